#include "cli/options.h"

#define FIELD(name) offsetof(options, name)

const option OPTIONS[] = {
    {"--model", "MODEL", OPTION_TEXT, FIELD(model), .required_by = TOKENIZE,
     .help = "a model's folder, or its name on the Hugging Face hub"},
    {"--data", "PATH", OPTION_TEXT, FIELD(data), .required_by = TOKENIZE,
     .help = "a text file, JSON Lines with text or input_ids, or a folder of them"},
    {"--out", "FILE", OPTION_TEXT, FIELD(out), .taken_by = TOKENIZE,
     .help = "a new file to write, in place of standard output"},
    {0},
};
