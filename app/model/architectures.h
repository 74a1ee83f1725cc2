/* Declares an architecture as data: what its config.json and its weights call things, and transformers'
 * defaults for it. */
#ifndef APP_MODEL_ARCHITECTURES_H
#define APP_MODEL_ARCHITECTURES_H

#include "model/config.h"

typedef enum setting_kind {
    SETTING_SIZE,          /* int64_t, from 1 */
    SETTING_OPTIONAL_SIZE, /* the same, and null sets it to 0: none, or derived from the others */
    SETTING_INDEX,         /* int64_t, from 0 */
    SETTING_POSITIVE,      /* double */
    SETTING_SWITCH,        /* bool */
    SETTING_ACTIVATION,    /* an activation without a gate */
    SETTING_FIXED,         /* must be absent, null, or `value` */
    SETTING_DROPOUT,       /* float, from 0 and below 1; `value` if absent */
    SETTING_KNOWN,         /* `names` are read by code of their own, or change nothing in training */
} setting_kind;

typedef struct setting_row {
    const char *name;
    setting_kind kind;
    size_t field;        /* its offset in model_config */
    const char *value;   /* as JSON */
    const char *way_out; /* for a model that is refused; may be NULL */
    const char *const *names;
} setting_row;

typedef enum width {
    NO_WIDTH,
    HIDDEN,
    QUERIES,
    KEYS,
    ALL_HEADS,
    HEAD_DIM,
    INNER,
    VOCABULARY,
    POSITIONS,
    WIDTHS
} width;

/* A module has a ".weight", and a ".bias" if the config gives its slot one. The rows of one slot are
 * concatenated. */
typedef struct module_row {
    const char *name;
    slot slot;
    width outputs, inputs;
} module_row;

/* All lists end with a row of zeros. */
typedef struct architecture {
    const char *model_type, *class_name;
    model_config defaults;
    const setting_row *settings[3]; /* they go before COMMON_SETTINGS */
    const rope_spelling *rope;      /* NULL if positions have an embedding */

    const char *body, *layers, *head; /* "model." + "layers." + "0." + a module, and "lm_head" */
    const module_row *modules[2];
    bool stores_transposed;    /* a layer's matrices are [inputs, outputs] */
    bool interleaves_qkv;      /* each head's query, key and value lie together */
    bool scales_residual_init; /* random weights that write to the stream start smaller in a deeper model */
    bool has_windows, has_pad_token;
} architecture;

/* transformers 5 uses this name for every head, even if the files have another. */
#define USUAL_HEAD "lm_head"

extern const architecture ARCHITECTURES[];
extern const setting_row COMMON_SETTINGS[];

#endif
