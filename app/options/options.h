/* Declares every option of every subcommand. A new one is a field here and a row in options.c. */
#ifndef APP_OPTIONS_OPTIONS_H
#define APP_OPTIONS_OPTIONS_H

#include "engine/memory.h"
#include "engine/optimizer.h"
#include "options/arguments.h"

/* The subcommands, a bit each. */
enum { TRAIN = 1 << 0, TOKENIZE = 1 << 1, PLAN = 1 << 2, VERIFY = 1 << 3, SCORE = 1 << 4 };
enum { LAUNCHES = TRAIN | SCORE | VERIFY }; /* those that have ranks */

enum { MOST_OPTIONS = 128 };

/* What `plan` simulates, or a dry run plans for. */
typedef enum machine {
    THIS_MACHINE,
    MACHINE_H100,
    MACHINE_H200,
    MACHINE_B200,
    MACHINE_A100,
    MACHINE_A100_40GB
} machine;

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
    int64_t save_every, eval_every; /* in steps; 0 for never */
    int64_t keep;                   /* 0 for all */
    double save_minutes, progress_every;
    bool resume, skips_bad_steps;

    packing packing;
    optimizer_settings optimizer;
    rsp_objective objective;
    double temperature;
    int add;       /* to the records: a bit for each policy */
    int save_type; /* 0 for the source's, else a type plus 1 */
    const char *save_gradients, *trace;
    wish recompute, offload;
    int64_t max_memory;
    bool dry_run;

    device_kind device;
    bool deterministic;
    int64_t dp, cp, threads, timeout;
    const char *isa;
    rsp_layout_kind layout;
    machine machine;
    rsp_plan_options plan;
    int64_t ulysses_degree;

    int64_t tokens;
    const char *docs, *svg, *timeline;
    bool as_json;
    int full_mask;
    int64_t sliding_window, sink_tokens, block;
    rsp_shape shape;
} options;

extern const option OPTIONS[];
extern const char *const LAYOUT_NAMES[], *const STRATEGY_NAMES[];

bool options_have(const options *given, const char *name);

/* Where the ranks are GPUs, gives the cost model their rates in place of a CPU's, unless those are given. */
void options_describe_machine(options *given);

/* Returns the options for reading data, without those that the model and the subcommand decide. */
read_options options_for_reading(const options *given);

/* The layout and the planner's options, with the library's defaults for what was not given. */
splitting options_splitting(const options *given);

/* settings.c. The settings are the options as a JSON object, whose keys are their names without the leading
 * dashes. --config reads one, and a run writes one. */

/* Sets the options that `words` did not, from `file` or else to their defaults. `file` may be NULL. Texts
 * point into it. */
rsp_status settings_read(json *file, const char *path, unsigned subcommand, char *const *words,
                         options *given);

/* Release `*made`, also after a failure. */
rsp_status settings_make(const options *given, unsigned subcommand, json **made);

/* Collective. A run that resumes keeps these settings of rank 0's `earlier`, unless they are given. */
rsp_status settings_inherit(rsp_group *group, json *earlier, options *given);

/* Collective. Checks that the ranks agree, since a launcher can give them different flags. */
rsp_status settings_check_ranks(rsp_group *group, const options *given, unsigned subcommand);

/* Fails, naming it, if an option that shapes the result differs from an earlier run's settings. */
rsp_status settings_compare(const options *given, json *earlier, const char *path);

#endif
