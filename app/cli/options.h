/* Every option of every subcommand. A new one is a field here and a row in options.c. */
#ifndef APP_CLI_OPTIONS_H
#define APP_CLI_OPTIONS_H

#include "cli/arguments.h"
#include "train/memory.h"
#include "train/training.h"

/* The subcommands, a bit each. */
enum { TRAIN = 1 << 0, TOKENIZE = 1 << 1, PLAN = 1 << 2, VERIFY = 1 << 3, SCORE = 1 << 4 };
enum { LAUNCHES = TRAIN | SCORE | VERIFY }; /* those that have ranks */

enum { MOST_OPTIONS = 128 };

/* A field whose option has no default and was not given is zero. */
typedef struct options {
    const char *model, *data, *out, *config;
    const char *config_out;    /* the --out that the config file has */
    bool is_set[MOST_OPTIONS]; /* by row: by the command line or that file, and not by default */
    string_list printed;       /* the numbers and objects of that file as text, which options point to */
    int as_megatron;
    value_list renamings;
    data_split split;
    grouping grouping;
    int64_t conventions;

    int random_init;
    bool no_dropout, no_adapter, tokenizer_json_only;
    rope_change rope;
    value_list sources, source_weights, eval_data;
    int64_t eval_seq_len;
    routine routine;
    bool resume;

    packing packing;
    optimizer_settings optimizer;
    rsp_objective objective;
    double temperature;
    int add;       /* to the records: a bit for each policy */
    int save_type; /* 0 for the source's, else a type plus 1 */
    const char *save_gradients, *trace;
    recomputation recompute;
    int64_t max_memory;
    bool dry_run;

    int64_t dp, cp, threads, timeout;
    const char *isa;
    rsp_layout_kind layout;
    rsp_plan_options plan;
    int64_t ulysses_degree;

    int64_t tokens;
    const char *docs, *svg;
    bool as_json;
    int full_mask;
    int64_t sliding_window, sink_tokens, block;
    rsp_shape shape;
} options;

extern const option OPTIONS[];
extern const char *const LAYOUT_NAMES[], *const STRATEGY_NAMES[];

bool options_have(const options *given, const char *name);

/* How data is read, less what the model and the subcommand decide. */
reading options_reading(const options *given);

/* The layout and the planner's options, with the library's defaults for what was not given. */
splitting options_splitting(const options *given);

/* The settings of a learner on this launch, less the model and the rows. */
learner_settings options_learner(const options *given, const launch *l);

/* A subcommand is a file of its own, and a row in main.c. */
rsp_status run_train(options *given);
rsp_status run_score(options *given);
rsp_status run_tokenize(options *given);
rsp_status run_plan(options *given);
rsp_status run_verify(options *given);

#endif
