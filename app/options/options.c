/* Lists every option in one table, which drives parsing, help, settings files and consistency checks. */
#include "options/options.h"

#include <math.h>

#include "device/sizes.h"

#define FIELD(name) offsetof(options, name)
#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})
#define QUOTED(number) #number
#define AS_TEXT(macro) QUOTED(macro)
#define MOST_TOKENS 2147483648.0

enum { SPLITS = LAUNCHES | PLAN, READS = TRAIN | SCORE | TOKENIZE };

const char *const LAYOUT_NAMES[] = {"auto",     "contiguous",      "zigzag", "zigzag-documents",
                                    "balanced", "whole-documents", NULL};
const char *const STRATEGY_NAMES[] = {"auto", "ring", "allgather", "alltoall", "hybrid", "relay", NULL};

const option OPTIONS[] = {
    {"--model", "MODEL", OPTION_TEXT, FIELD(model), .required_by = LAUNCHES | TOKENIZE, .taken_by = PLAN,
     .scope = OF_JOB, .help = "a model's folder, or its name on the Hugging Face hub"},
    {"--data", "PATH", OPTION_TEXT, FIELD(data), .required_by = SCORE | TOKENIZE, .scope = OF_JOB,
     .help = "text, JSON Lines or Megatron's .bin, or a folder of them; gzip and zstd will do"},
    {"--data", "PATH...", OPTION_TEXT, FIELD(sources), .required_by = TRAIN, .is_list = true, .scope = OF_JOB,
     .help = "text, JSON Lines or Megatron's .bin, or folders of them; gzip and zstd will do"},
    {"--data-weights", "X...", OPTION_REAL, FIELD(source_weights), NULL, 1e-12, 1e18, .taken_by = TRAIN,
     .is_list = true, .help = "each --data's share of the tokens (default: one epoch over all of them)"},
    {"--split", NULL, OPTION_CHOICE, FIELD(split), "train",
     .choices = NAMES("train", "validation", "test", "all"), .taken_by = READS, .scope = OF_JOB,
     .help = "which split to read of a --data folder whose files are named by their splits"},
    {"--field", "NAME=MEANING...", OPTION_TEXT, FIELD(renamings), .taken_by = READS, .is_list = true,
     .scope = OF_JOB,
     .help = "read a record's field as another, such as body=text; NAME=ignore if it is harmless"},
    {"--out", "FILE", OPTION_TEXT, FIELD(out), .taken_by = SCORE | TOKENIZE, .scope = OF_JOB,
     .help = "a new file to write, in place of standard output"},
    {"--out", "DIR", OPTION_TEXT, FIELD(out), .required_by = TRAIN, .scope = OF_JOB,
     .help = "where metrics, settings, checkpoints and model/ go; no other run's are overwritten"},
    {"--format", NULL, OPTION_CHOICE, FIELD(as_megatron), "jsonl", .choices = NAMES("jsonl", "megatron"),
     .taken_by = TOKENIZE, .help = "records with input_ids, or with --out NAME.bin, that and NAME.idx"},
    {"--config", "FILE", OPTION_TEXT, FIELD(config), .taken_by = SPLITS | TOKENIZE, .scope = OF_RANK,
     .help = "these options as a JSON object, such as a run's settings.json; the command line wins"},

    {"--init", NULL, OPTION_CHOICE, FIELD(random_init), "pretrained",
     .choices = NAMES("pretrained", "random"), .taken_by = TRAIN | VERIFY,
     .help = "random needs only the model's config.json, and is verify's default on GPUs"},
    {"--no-adapter", NULL, OPTION_SWITCH, FIELD(no_adapter), .taken_by = LAUNCHES,
     .help = "take the base model alone, without the adapter that --model holds"},
    {"--tokenizer-json-only", NULL, OPTION_SWITCH, FIELD(tokenizer_json_only),
     .taken_by = TRAIN | SCORE | TOKENIZE,
     .help = "read tokenizer.json alone, without what AutoTokenizer adds to it"},
    {"--no-dropout", NULL, OPTION_SWITCH, FIELD(no_dropout), .taken_by = TRAIN | VERIFY,
     .help = "leave out the dropout of the model's config, as grpo and gspo do"},
    {"--rope-theta", "X", OPTION_REAL, FIELD(rope.theta), NULL, 2, 1e30, .taken_by = LAUNCHES,
     .help = "RoPE's base, in place of the model's"},
    {"--rope-scaling", "KIND:FACTOR", OPTION_TEXT, FIELD(rope.scaling), .taken_by = LAUNCHES,
     .help = "linear:4, yarn:4, llama3:8, none, or a JSON object, in place of the model's"},

    {"--seq-len", "N", OPTION_INTEGER, FIELD(packing.seq_len), NULL, 1, MOST_TOKENS, .required_by = TRAIN,
     .help = "the most tokens in a row; documents are packed into rows"},
    {"--seq-len", "N", OPTION_INTEGER, FIELD(packing.seq_len), NULL, 1, MOST_TOKENS, .taken_by = SCORE,
     .help = "cut longer documents into segments of N tokens (default: cut none)"},
    {"--steps", "N", OPTION_INTEGER, FIELD(optimizer.steps), NULL, 1, INFINITY, .required_by = TRAIN,
     .scope = OF_JOB, .help = "optimizer steps; the data repeats until then"},
    {"--global-batch-size", "ROWS", OPTION_INTEGER, FIELD(packing.rows_per_step), "1", 1, INFINITY,
     .taken_by = TRAIN, .help = "rows in a step, whose gradients are accumulated"},
    {"--seed", "N", OPTION_INTEGER, FIELD(packing.seed), "0", 0, INFINITY, .taken_by = TRAIN | VERIFY,
     .help = "for shuffling, dropout and random weights, and for verify's random tokens"},
    {"--no-shuffle", NULL, OPTION_SWITCH, FIELD(packing.in_order), .taken_by = TRAIN,
     .help = "take documents in the data's order"},
    {"--overlong", NULL, OPTION_CHOICE, FIELD(packing.overlong), "error",
     .choices = NAMES("error", "drop", "truncate"), .taken_by = TRAIN,
     .help = "for a rollout or a record with labels that is longer than a row"},
    {"--no-share-prompts", NULL, OPTION_SWITCH, FIELD(packing.copy_prompts), .taken_by = TRAIN | SCORE,
     .help = "give each response its own copy of its prompt, as --exact does"},

    {"--objective", NULL, OPTION_CHOICE, FIELD(objective.kind), "lm", .choices = NAMES("lm", "grpo", "gspo"),
     .taken_by = TRAIN,
     .help = "cross-entropy, or a clipped policy loss with ratios by token or by response"},
    {"--group-by", NULL, OPTION_CHOICE, FIELD(grouping), "auto", .choices = NAMES("auto", "name", "prompt"),
     .taken_by = TRAIN, .scope = OF_JOB,
     .help = "compare rewards within a group's name, or its name and prompt; auto refuses a reused name"},
    {"--loss-reduction", NULL, OPTION_CHOICE, FIELD(objective.reduction), "token",
     .choices = NAMES("token", "sample"), .taken_by = TRAIN,
     .help = "the mean over a step's targets, or over its documents' own means"},
    {"--temperature", "T", OPTION_REAL, FIELD(temperature), "1", 1e-6, 1e6, .taken_by = TRAIN | SCORE,
     .help = "divides the logits; use the one that the rollouts were sampled at"},
    {"--exact", NULL, OPTION_SWITCH, FIELD(plan.exact), .taken_by = TRAIN | SCORE,
     .help = "log-probs with the same bits at every degree, layout and packing"},
    {"--clip-low", "X", OPTION_REAL, FIELD(objective.clip_low), "0.2", 0, INFINITY, .taken_by = TRAIN,
     .help = "a ratio is clipped at 1 - X"},
    {"--clip-high", "X", OPTION_REAL, FIELD(objective.clip_high), "0.2", 0, INFINITY, .taken_by = TRAIN,
     .help = "a ratio is clipped at 1 + X"},
    {"--dual-clip", "X", OPTION_REAL, FIELD(objective.dual_clip), NULL, 1, INFINITY, .taken_by = TRAIN,
     .help = "a ratio is also clipped at X under a negative advantage (default: no such clip)"},
    {"--kl-coef", "X", OPTION_REAL, FIELD(objective.kl_coef), "0", 0, INFINITY, .taken_by = TRAIN,
     .help = "the weight of the KL from ref_logprobs"},
    {"--kl-estimator", NULL, OPTION_CHOICE, FIELD(objective.kl_estimator), "k3",
     .choices = NAMES("k1", "k2", "k3"), .taken_by = TRAIN,
     .help = "with k = log p - ref: k, k^2 / 2, or exp(-k) - 1 + k"},
    {"--entropy-coef", "X", OPTION_REAL, FIELD(objective.entropy_coef), "0", -1e6, 1e6, .taken_by = TRAIN,
     .help = "the weight of the entropy bonus"},
    {"--add", NULL, OPTION_CHOICE, FIELD(add), "nothing",
     .choices = NAMES("nothing", "old_logprobs", "ref_logprobs", "both"), .taken_by = SCORE,
     .help = "print the rollouts themselves, with their log-probs in this field"},

    {"--lr", "X", OPTION_REAL, FIELD(optimizer.lr), "5e-5", 0, INFINITY, .taken_by = TRAIN,
     .help = "AdamW's peak learning rate"},
    {"--schedule", NULL, OPTION_CHOICE, FIELD(optimizer.schedule), "constant",
     .choices = NAMES("constant", "linear", "cosine"), .taken_by = TRAIN,
     .help = "how the rate falls after the warm-up"},
    {"--warmup-steps", "N", OPTION_INTEGER, FIELD(optimizer.warmup_steps), "0", 0, INFINITY,
     .taken_by = TRAIN, .help = "steps in which the rate rises from 0"},
    {"--beta1", "X", OPTION_REAL, FIELD(optimizer.beta1), "0.9", 0, 0.9999999, .taken_by = TRAIN,
     .help = "the first moment's decay"},
    {"--beta2", "X", OPTION_REAL, FIELD(optimizer.beta2), "0.999", 0, 0.9999999, .taken_by = TRAIN,
     .help = "the second moment's decay"},
    {"--eps", "X", OPTION_REAL, FIELD(optimizer.epsilon), "1e-8", 1e-37, INFINITY, .taken_by = TRAIN,
     .help = "added to AdamW's denominator"},
    {"--weight-decay", "X", OPTION_REAL, FIELD(optimizer.weight_decay), "0", 0, INFINITY, .taken_by = TRAIN,
     .help = "AdamW's weight decay, on every parameter"},
    {"--max-grad-norm", "X", OPTION_REAL, FIELD(optimizer.max_gradient_norm), "1", 0, INFINITY,
     .taken_by = TRAIN, .help = "clip the gradient to this norm; 0 turns that off"},

    {"--save-every", "STEPS", OPTION_INTEGER, FIELD(save_every), NULL, 0, INFINITY, .taken_by = TRAIN,
     .scope = OF_JOB, .help = "write a checkpoint so often, and at the end"},
    {"--save-minutes", "X", OPTION_REAL, FIELD(save_minutes), "30", 0, INFINITY, .taken_by = TRAIN,
     .scope = OF_JOB, .help = "without --save-every, write one so often in place of the last; 0 for never"},
    {"--keep", "N", OPTION_INTEGER, FIELD(keep), NULL, 1, INFINITY, .taken_by = TRAIN, .scope = OF_JOB,
     .help = "remove all but the newest N checkpoints (default: keep all)"},
    {"--resume", NULL, OPTION_SWITCH, FIELD(resume), .taken_by = TRAIN, .scope = OF_CALL,
     .help = "go on from --out's newest checkpoint, if any; degrees may differ, and --steps be more"},
    {"--skip-bad-steps", NULL, OPTION_SWITCH, FIELD(skips_bad_steps), .taken_by = TRAIN, .scope = OF_JOB,
     .help = "go on without the update where a loss or gradient is not finite"},
    {"--conventions", "N", OPTION_INTEGER, FIELD(conventions), "2", 1, 2, .taken_by = TRAIN,
     .help = "1 reads data and RoPE flags as version 0.1.0 did; --resume takes its run's"},
    {"--eval-data", "PATH...", OPTION_TEXT, FIELD(eval_data), .taken_by = TRAIN, .is_list = true,
     .scope = OF_JOB, .help = "report the cross-entropy on this after the last step"},
    {"--eval-every", "STEPS", OPTION_INTEGER, FIELD(eval_every), NULL, 1, INFINITY, .taken_by = TRAIN,
     .scope = OF_JOB, .help = "also evaluate after every so many steps"},
    {"--eval-seq-len", "N", OPTION_INTEGER, FIELD(eval_seq_len), NULL, 1, MOST_TOKENS, .taken_by = TRAIN,
     .scope = OF_JOB, .help = "cut its longer documents into segments of N tokens (default: cut none)"},
    {"--progress-every", "SECONDS", OPTION_REAL, FIELD(progress_every), "10", 0, INFINITY, .taken_by = TRAIN,
     .scope = OF_RANK, .help = "report progress so often within a long step"},

    {"--save-type", NULL, OPTION_CHOICE, FIELD(save_type), "fp32",
     .choices = NAMES("source", "fp32", "bf16", "fp16"), .taken_by = TRAIN, .scope = OF_JOB,
     .help = "the saved model's type; 16 bits lose small updates. --resume converts a finished run"},
    {"--save-gradients", "FILE", OPTION_TEXT, FIELD(save_gradients), .taken_by = TRAIN, .scope = OF_JOB,
     .help = "write the first step's gradients, before clipping, as safetensors"},
    {"--recompute", NULL, OPTION_CHOICE, FIELD(recompute), "auto", .choices = NAMES("auto", "on", "off"),
     .taken_by = TRAIN, .scope = OF_RANK,
     .help = "recompute activations in backward; auto does if the run would not fit otherwise"},
    {"--offload", NULL, OPTION_CHOICE, FIELD(offload), "auto", .choices = NAMES("auto", "on", "off"),
     .taken_by = TRAIN, .scope = OF_RANK,
     .help = "move what a GPU's layers keep for recomputation to the host; auto moves as little as it must"},
    {"--max-memory", "BYTES", OPTION_INTEGER, FIELD(max_memory), NULL, 1, INFINITY, .taken_by = TRAIN | SCORE,
     .scope = OF_RANK,
     .help = "the memory that a rank may use on its device, as 8e9 (default: its share of what is free)"},
    {"--dry-run", NULL, OPTION_SWITCH, FIELD(dry_run), .taken_by = TRAIN, .scope = OF_CALL,
     .help = "check the inputs, print a rank's memory, and write nothing"},
    {"--machine", NULL, OPTION_CHOICE, FIELD(machine), "this",
     .choices = NAMES("this", "h100", "h200", "b200", "a100", "a100-40gb"), .taken_by = TRAIN,
     .scope = OF_CALL,
     .help = "for --dry-run: each rank has such a GPU, whatever --device says; none need be here"},
    {"--trace", "FILE", OPTION_TEXT, FIELD(trace), .taken_by = TRAIN, .scope = OF_JOB,
     .help = "write when each rank computes and waits, for ui.perfetto.dev"},

    {"--tokens", "N", OPTION_INTEGER, FIELD(tokens), "500", 8, MOST_TOKENS, .taken_by = VERIFY,
     .help = "tokens in the row that is compared"},
    {"--tokens", "N", OPTION_INTEGER, FIELD(tokens), NULL, 1, MOST_TOKENS, .taken_by = PLAN,
     .help = "one document of this length"},
    {"--docs", "FILE", OPTION_TEXT, FIELD(docs), .taken_by = PLAN,
     .help = "packed documents: a length on each line"},
    {"--mask", NULL, OPTION_CHOICE, FIELD(full_mask), "causal", .choices = NAMES("causal", "full"),
     .taken_by = PLAN, .help = "the mask inside each document"},
    {"--sliding-window", "N", OPTION_INTEGER, FIELD(sliding_window), NULL, 1, INFINITY, .taken_by = PLAN,
     .help = "a token sees itself and N - 1 before it; under a full mask, after it too"},
    {"--sink-tokens", "N", OPTION_INTEGER, FIELD(sink_tokens), NULL, 1, INFINITY, .taken_by = PLAN,
     .help = "leading tokens that stay visible outside the window"},
    {"--block", "N", OPTION_INTEGER, FIELD(block), NULL, 1, INFINITY, .taken_by = PLAN,
     .help = "block-causal: a token sees all of its own block of N"},
    {"--heads", "N", OPTION_INTEGER, FIELD(shape.heads), NULL, 1, 65536, .taken_by = PLAN,
     .help = "query heads (default: the model's, or 32)"},
    {"--kv-heads", "N", OPTION_INTEGER, FIELD(shape.kv_heads), NULL, 1, 65536, .taken_by = PLAN,
     .help = "KV heads (default: the model's, or --heads, or 8)"},
    {"--head-dim", "N", OPTION_INTEGER, FIELD(shape.dim), NULL, 1, RSP_MAX_HEAD_DIM, .taken_by = PLAN,
     .help = "the size of a head (default: the model's, or 128)"},
    {"--type", NULL, OPTION_CHOICE, FIELD(shape.type), "fp32", .choices = NAMES("fp32", "bf16", "fp16"),
     .taken_by = PLAN, .help = "the type of queries, keys and values"},
    {"--json", NULL, OPTION_SWITCH, FIELD(as_json), .taken_by = PLAN,
     .help = "print JSON in place of tables"},
    {"--machine", NULL, OPTION_CHOICE, FIELD(machine), "cpu", .choices = NAMES("cpu", "h100"),
     .taken_by = PLAN,
     .help = "sets --ranks-per-node, --flops, both bandwidths, --latency and --type, unless they are given"},
    {"--timeline", "FILE", OPTION_TEXT, FIELD(timeline), .taken_by = PLAN,
     .help = "write the simulated kernels and exchanges to a new file that Perfetto opens"},
    {"--svg", "FILE", OPTION_TEXT, FIELD(svg), .taken_by = PLAN,
     .help = "draw the mask by owner, and each rank's work, in a new file"},

    {"--device", NULL, OPTION_CHOICE, FIELD(device), "cpu", .choices = NAMES("cpu", "cuda"),
     .taken_by = LAUNCHES, .scope = OF_JOB,
     .help = "compute on CPUs in fp32, or on NVIDIA GPUs in bf16; ranks beyond their number share them"},
    {"--deterministic", NULL, OPTION_SWITCH, FIELD(deterministic), .taken_by = TRAIN, .scope = OF_JOB,
     .help = "on a GPU, take a slower backward pass of attention that repeats bit for bit"},
    {"--dp", "N", OPTION_INTEGER, FIELD(dp), "1", 1, 1 << 20, .taken_by = TRAIN, .scope = OF_JOB,
     .help = "replicas of --cp ranks each, which share a step's rows"},
    {"--cp", "N", OPTION_INTEGER, FIELD(cp), NULL, 1, 1 << 20, .taken_by = LAUNCHES, .scope = OF_RANK,
     .help = "ranks that a row is split over (default: the launcher's over --dp, or 1)"},
    {"--cp", "N", OPTION_INTEGER, FIELD(cp), NULL, 1, 1 << 20, .required_by = PLAN, .scope = OF_RANK,
     .help = "ranks that the row is split over"},
    {"--threads", "N", OPTION_INTEGER, FIELD(threads), NULL, 1, RSP_MAX_THREADS, .taken_by = LAUNCHES,
     .scope = OF_RANK, .help = "threads of each rank (default: its share of the cores)"},
    {"--timeout", "SECONDS", OPTION_INTEGER, FIELD(timeout), AS_TEXT(LAUNCH_USUAL_TIMEOUT), 0, 1e9,
     .taken_by = LAUNCHES, .scope = OF_RANK,
     .help = "end the job if a rank is silent or blocked so long; a slow step is neither; 0 for never"},
    {"--isa", "NAME", OPTION_TEXT, FIELD(isa), .taken_by = LAUNCHES, .scope = OF_RANK,
     .help = "avx512, avx2, neon or portable (default: the best here)"},
    {"--layout", NULL, OPTION_CHOICE, FIELD(layout), "auto", .choices = LAYOUT_NAMES, .taken_by = SPLITS,
     .scope = OF_JOB, .help = "which rank holds which tokens"},
    {"--strategy", NULL, OPTION_CHOICE, FIELD(plan.strategy), "auto", .choices = STRATEGY_NAMES,
     .taken_by = SPLITS, .scope = OF_JOB,
     .help = "ring, all-gather, all-to-all (Ulysses), Ulysses groups in a ring, or once to each node"},
    {"--ulysses-degree", "N", OPTION_INTEGER, FIELD(ulysses_degree), NULL, 1, 1 << 20, .taken_by = SPLITS,
     .scope = OF_JOB, .help = "ranks in a Ulysses group of hybrid (default: the cheapest)"},
    {"--key-budget", "BYTES", OPTION_INTEGER, FIELD(plan.key_budget), NULL, 1, INFINITY, .taken_by = SPLITS,
     .scope = OF_JOB,
     .help = "for keys, values and their gradients in transit (default: a ring's; in plan, no limit)"},
    {"--ranks-per-node", "N", OPTION_INTEGER, FIELD(plan.ranks_per_node), NULL, 1, INFINITY,
     .taken_by = SPLITS, .scope = OF_JOB,
     .help = "consecutive ranks that share a node (default: as launched; in plan, all)"},
    {"--flops", "X", OPTION_REAL, FIELD(plan.flops), "2e11", 1, INFINITY, .taken_by = SPLITS, .scope = OF_JOB,
     .follows_device = true, .help = "for the cost model: a rank's, in attention"},
    {"--bandwidth", "X", OPTION_REAL, FIELD(plan.bandwidth), "3e9", 1, INFINITY, .taken_by = SPLITS,
     .scope = OF_JOB, .follows_device = true,
     .help = "for the cost model: bytes a second into a rank from other nodes"},
    {"--node-bandwidth", "X", OPTION_REAL, FIELD(plan.node_bandwidth), NULL, 1, INFINITY, .taken_by = SPLITS,
     .scope = OF_JOB, .follows_device = true,
     .help = "the same from its own node (default: 3.3 times --bandwidth)"},
    {"--latency", "X", OPTION_REAL, FIELD(plan.latency), "5e-6", 0, INFINITY, .taken_by = SPLITS,
     .scope = OF_JOB, .follows_device = true,
     .help = "for the cost model: seconds until an exchange's first bytes arrive"},
    {0},
};

_Static_assert(RSP_COUNT(OPTIONS) <= MOST_OPTIONS, "is_set has a place for each row");

bool options_have(const options *given, const char *name) {
    for (const option *entry = OPTIONS; entry->name; entry++)
        if (given->is_set[entry - OPTIONS] && strcmp(entry->name, name) == 0) return true;
    return false;
}

/* Nodes of eight H100s with a 400 Gb/s link each, at the rates that attention and NCCL reach there. */
void options_describe_machine(options *given) {
    if (given->machine != THIS_MACHINE) given->device = DEVICE_CUDA;
    if (given->device == DEVICE_CPU) return;
    if (!options_have(given, "--ranks-per-node") && given->machine != THIS_MACHINE)
        given->plan.ranks_per_node = 8;
    if (!options_have(given, "--flops")) given->plan.flops = 5e14;
    if (!options_have(given, "--bandwidth")) given->plan.bandwidth = 45e9;
    if (!options_have(given, "--node-bandwidth")) given->plan.node_bandwidth = 3e11;
    if (!options_have(given, "--latency")) given->plan.latency = 1e-5;
    if (!options_have(given, "--type")) given->shape.type = RSP_BF16;
}

read_options options_for_reading(const options *given) {
    return (read_options){.tokenizer_json_only = given->tokenizer_json_only,
                          .renamings = given->renamings.texts,
                          .renaming_count = given->renamings.count,
                          .grouping = GROUP_BY_NAME,
                          .split = given->split,
                          .out = given->out,
                          .takes_lone_split = !options_have(given, "--split"),
                          .conventions = given->conventions};
}

splitting options_splitting(const options *given) {
    const rsp_plan_options defaults = RSP_PLAN_DEFAULTS;
    splitting how = {given->layout, given->plan, device_type(given->device)};
    how.plan.size = sizeof how.plan;
    how.plan.ulysses_degree = (int)given->ulysses_degree;
    if (how.plan.node_bandwidth == 0)
        how.plan.node_bandwidth = how.plan.bandwidth / defaults.bandwidth * defaults.node_bandwidth;
    return how;
}
