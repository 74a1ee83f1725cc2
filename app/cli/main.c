/* Finds the subcommand, reads its options, and turns a failure into a message and an exit code. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "cli/commands.h"
#include "launch/launch.h"
#include "os/file.h"
#include "os/message.h"

enum { EXIT_BAD_INPUT = 2 };

typedef struct subcommand {
    const char *name;
    unsigned bit;
    rsp_status (*run)(options *given);
    const char *summary;
    const char *examples[4]; /* what follows the name */
} subcommand;

static const subcommand SUBCOMMANDS[] = {
    {
        "train",
        TRAIN,
        run_train,
        "Fine-tune a model on rows that are each split over ranks: threads, or those of mpirun or srun.",
        {"--model HuggingFaceTB/SmolLM2-135M-Instruct --data book.txt --out run --seq-len 8192 --steps 20 "
         "--cp 2",
         "--model ./my-model --data chats.jsonl --out run --seq-len 32768 --steps 500 --dp 2 --cp 4 \\\n"
         "      --global-batch-size 8 --lr 2e-5 --schedule cosine --warmup-steps 20 --save-every 50 --resume",
         "--model ./my-model --data scored.jsonl --out run --seq-len 8192 --steps 4 --cp 2 \\\n"
         "      --objective grpo --kl-coef 0.01 --exact",
         "--model Qwen/Qwen3-8B --data books --out run --seq-len 1048576 --steps 100 --cp 8 --device cuda"},
    },
    {
        "score",
        SCORE,
        run_score,
        "Print each record's log-probs and entropy as a line of JSON, and report the perplexity.",
        {"--model HuggingFaceTB/SmolLM2-135M-Instruct --data book.txt --seq-len 8192 --cp 2 --out "
         "scores.jsonl",
         "--model ./my-model --data rollouts.jsonl --add both --exact --out scored.jsonl"},
    },
    {
        "tokenize",
        TOKENIZE,
        run_tokenize,
        "Print the token ids of each document as a line of JSON, or write them in Megatron's format.",
        {"--model HuggingFaceTB/SmolLM2-135M-Instruct --data book.txt",
         "--model ./my-model --data books/ --format megatron --out books.bin"},
    },
    {
        "plan",
        PLAN,
        run_plan,
        "Show each rank's tokens, work, traffic and buffers for one layer's attention, without running it.",
        {"--tokens 131072 --cp 8", "--tokens 524288 --cp 64 --sliding-window 4096 --json",
         "--docs lengths.txt --cp 64 --machine h100 --svg plan.svg --timeline plan.json"},
    },
    {
        "verify",
        VERIFY,
        run_verify,
        "Compare a model's loss and gradients on a small row at degree 1 and at degree N.",
        {"--model HuggingFaceTB/SmolLM2-135M-Instruct --cp 3", "--model ./my-model --cp 4 --strategy hybrid"},
    },
};

static void print_overview(void) {
    printf("ringspan trains language models on long sequences, each split over ranks.\n\n"
           "Usage: ringspan SUBCOMMAND [OPTION]...\n"
           "       ringspan SUBCOMMAND --help\n"
           "       ringspan --version\n\nSubcommands:\n");
    for (int64_t i = 0; i < RSP_COUNT(SUBCOMMANDS); i++)
        printf("  %-10s%s\n", SUBCOMMANDS[i].name, SUBCOMMANDS[i].summary);
    printf("\nExamples:\n");
    for (int64_t i = 0; i < RSP_COUNT(SUBCOMMANDS); i++)
        printf("  ringspan %s %s\n", SUBCOMMANDS[i].name, SUBCOMMANDS[i].examples[0]);
}

static void print_help(const subcommand *chosen) {
    printf("%s\n\nUsage: ringspan %s", chosen->summary, chosen->name);
    arguments_print_usage(OPTIONS, chosen->bit);
    printf(" [OPTION]...\n\nOptions:\n");
    arguments_print_options(OPTIONS, chosen->bit);
    printf("\nExamples:\n");
    for (int64_t i = 0; i < RSP_COUNT(chosen->examples) && chosen->examples[i]; i++)
        printf("  ringspan %s %s\n", chosen->name, chosen->examples[i]);
}

static bool asks_for_help(const char *word) { return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0; }

static rsp_status run_subcommand(const subcommand *chosen, char *const *words) {
    for (char *const *word = words; *word; word++)
        if (asks_for_help(*word)) {
            print_help(chosen);
            return RSP_OK;
        }
    options given = {0};
    json *file = NULL;
    rsp_status status = arguments_take(OPTIONS, chosen->bit, words, &given);
    if (status == RSP_OK && given.config) status = json_read_file(given.config, &file);
    if (status == RSP_OK) status = settings_read(file, given.config, chosen->bit, words, &given);
    if (status == RSP_OK) {
        /* A command that writes its results to files goes on when nobody reads its messages. */
        if (given.out) signal(SIGPIPE, SIG_IGN);
        options_describe_machine(&given);
        status = chosen->run(&given);
    } else {
        rsp_set_error("%s; see ringspan %s --help", rsp_last_error(), chosen->name);
        if (chosen->bit & LAUNCHES) status = launch_refuse(status);
    }
    string_list_free(&given.printed);
    json_free(file);
    return status;
}

static rsp_status run(char *const *words) {
    if (!words[0]) return RSP_FAIL(RSP_INVALID, "a subcommand is needed; see ringspan --help");
    for (int64_t i = 0; i < RSP_COUNT(SUBCOMMANDS); i++)
        if (strcmp(words[0], SUBCOMMANDS[i].name) == 0) return run_subcommand(&SUBCOMMANDS[i], words + 1);
    if (asks_for_help(words[0]))
        print_overview();
    else if (strcmp(words[0], "--version") == 0)
        puts("ringspan " RSP_VERSION);
    else
        return RSP_FAIL(RSP_INVALID, "unknown subcommand '%s'; see ringspan --help", words[0]);
    return RSP_OK;
}

int main(int count, char **words) {
    signal(SIGXFSZ, SIG_IGN); /* a file at its limit fails as on a full disk */
    /* A file that we open must not get a closed standard stream's descriptor, and with it our messages. */
    for (int number = 0; number <= STDERR_FILENO; number++)
        if (fcntl(number, F_GETFD) < 0) open("/dev/null", O_RDONLY);
    rsp_status status = run(count > 0 ? words + 1 : words);
    if (status == RSP_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = FILE_FAIL("write to", "standard output");
    if (status != RSP_OK) message_print("%s", rsp_last_error());
    launch_end(status);
    if (status == RSP_OK) return EXIT_SUCCESS;
    return status == RSP_INVALID || status == RSP_UNSUPPORTED || status == RSP_MISMATCH ? EXIT_BAD_INPUT
                                                                                        : EXIT_FAILURE;
}
