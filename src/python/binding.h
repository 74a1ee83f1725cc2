/* Everything that the Python package can see of the library. The build preprocesses this header and embeds
 * the text (cmake/PythonDeclarations.cmake), and python/ringspan/_native.py gives that text to cffi. So
 * Python has every type and enum of the headers below, and can call the functions that are marked RSP_API.
 *
 * cffi reads plain declarations only, so no type here may come from a system header, apart from those of
 * <stdint.h>, <stddef.h> and <stdbool.h>. The package and the library ship in one wheel, so none of this is a
 * promise to anyone else. */
#ifndef RSP_PYTHON_BINDING_H
#define RSP_PYTHON_BINDING_H

#include <ringspan/logprobs.h>

#include "attention/call.h"
#include "loss/objective.h"
#include "loss/term_loss.h"
#include "plan/layout.h"
#include "plan/lower.h"
#include "plan/recurrence.h"

/* The embedded text. */
RSP_API const char *rsp_py_declarations(void);

RSP_API rsp_mask_complexity rsp_py_mask_complexity(const rsp_mask *mask);
RSP_API bool rsp_py_mask_is_causal(const rsp_mask *mask);

/* Returns [queries, keys] of bools, which stay valid until its next call, or NULL to stop with an error. */
typedef const bool *rsp_py_tile_predicate(int64_t q0, int64_t q1, int64_t k0, int64_t k1);
RSP_API rsp_status rsp_py_mask_filter(const rsp_mask *base, const rsp_mask *beside,
                                      rsp_py_tile_predicate *keep, rsp_mask **mask);

/* The functions of plan/batch.h. */
RSP_API rsp_status rsp_py_mask_of_batch(const rsp_mask *const *rows, int64_t count, rsp_mask **mask);
RSP_API rsp_status rsp_py_layout_of_batch(const rsp_layout *row, const rsp_mask *batch, rsp_layout **layout);

/* Those of plan/recurrence.h. */
RSP_API rsp_status rsp_py_recurrence_create(const rsp_mask *mask, const rsp_layout *layout, int rank,
                                            int64_t history, int64_t heads, rsp_recurrence **recurrence);
RSP_API void rsp_py_recurrence_destroy(rsp_recurrence *recurrence);

/* Carries out the steps [start, end) of the call's pass on the CPU, and skips the transfers among them. */
RSP_API void rsp_py_compute(rsp_cpu *cpu, const rsp_call *call, char *workspace, int64_t start, int64_t end);

/* One attention step in the forms of plan/lower.h. The results start zeroed, and are freed also after a
 * failure. */
RSP_API rsp_status rsp_py_tiles(const rsp_pass *pass, int64_t step, rsp_tiling tiling, rsp_tile_list *tiles);
RSP_API void rsp_py_tiles_free(rsp_tile_list *tiles);
RSP_API rsp_status rsp_py_grid(const rsp_pass *pass, int64_t step, rsp_grid *grid);
RSP_API void rsp_py_grid_free(rsp_grid *grid);

/* See loss/objective.h and loss/formulas.h. */
RSP_API rsp_status rsp_py_check_given_inputs(const rsp_objective *objective, const rsp_given_inputs *given);
RSP_API void rsp_py_losses(const rsp_objective *objective, const rsp_term *terms, int64_t count,
                           rsp_term_loss *losses);

/* The rest is in gpu_binding.c, which a build without nvcc lacks. The GPU's types stay opaque here, since
 * their headers need CUDA's. PyTorch owns the stream and all of the GPU's memory. */
typedef struct rsp_gpu rsp_gpu;
typedef struct rsp_gpu_pass rsp_gpu_pass;

/* The emulator takes tensors in the host's memory. */
RSP_API bool rsp_py_gpu_is_emulated(void);

/* Fails with RSP_UNSUPPORTED, and says why, if our kernels cannot run on that GPU. */
RSP_API rsp_status rsp_py_gpu_create(int number, rsp_gpu **gpu);
RSP_API void rsp_py_gpu_destroy(rsp_gpu *gpu);
RSP_API int rsp_py_gpu_capability(const rsp_gpu *gpu);
RSP_API bool rsp_py_gpu_is_proven(int capability);

/* A call, and how it is to use a GPU. */
typedef struct rsp_py_gpu_call {
    const rsp_call *call;
    const rsp_gpu *gpu;
    int reserved_sms;
    bool deterministic;
} rsp_py_gpu_call;

/* Identifies the kernel that serves the call. Calls with the same pass and kernel can share an rsp_gpu_pass.
 */
RSP_API uintptr_t rsp_py_gpu_kernel(const rsp_py_gpu_call *call);

RSP_API rsp_status rsp_py_gpu_pass_create(const rsp_py_gpu_call *call, rsp_gpu_pass **pass);
RSP_API void rsp_py_gpu_pass_destroy(rsp_gpu_pass *pass);

/* The bytes that the caller has to copy to the GPU. */
RSP_API const char *rsp_py_gpu_tables(const rsp_gpu_pass *pass, int64_t *bytes);
RSP_API int64_t rsp_py_gpu_workspace_bytes(const rsp_py_gpu_call *call, const rsp_gpu_pass *pass);

/* rsp_py_compute and rsp_py_losses, queued on `stream`, a cudaStream_t. The caller has made the GPU PyTorch's
 * current one. */
RSP_API rsp_status rsp_py_gpu_compute(const rsp_py_gpu_call *call, const rsp_gpu_pass *pass,
                                      const char *tables, char *workspace, void *stream, int64_t start,
                                      int64_t end);
RSP_API rsp_status rsp_py_gpu_losses(const rsp_gpu *gpu, void *stream, const rsp_objective *objective,
                                     const rsp_term *terms, int64_t count, rsp_term_loss *losses);

#endif
