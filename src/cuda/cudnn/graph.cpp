#include "cuda/cudnn/graph.h"

#include <cudnn_frontend.h>

#include <cstring>
#include <list>

#include "base/status.h"

namespace fe = cudnn_frontend;

struct rsp_cudnn_graph {
    rsp_cudnn_shape shape;
    fe::graph::Graph graph;
};

struct rsp_cudnn_handle {
    int capability = 0;
    cudnnHandle_t handle = nullptr;
    std::shared_ptr<fe::DeviceProperties> properties; /* in place of a handle */
    std::list<rsp_cudnn_graph> plans;
};

namespace {

using tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

/* The frontend works around faults of earlier ones in windows and head sizes, which we use. */
constexpr size_t OLDEST_CUDNN = 91300;

rsp_status check(cudnnStatus_t status, const char *function) {
    if (status == CUDNN_STATUS_SUCCESS) return RSP_OK;
    return RSP_FAIL(RSP_SYSTEM, "%s failed: %s", function, cudnnGetErrorString(status));
}

/* No exception may reach C. */
template <typename Body> rsp_status guarded(Body body) noexcept {
    try {
        return body();
    } catch (const std::bad_alloc &) {
        return RSP_FAIL(RSP_NO_MEMORY, "cuDNN's frontend ran out of memory");
    } catch (const std::exception &error) {
        return RSP_FAIL(RSP_SYSTEM, "cuDNN's frontend failed: %s", error.what());
    }
}

int64_t id_of(int operand) { return operand + 1; }

/* States one shape as a graph. */
class graph_writer {
  public:
    explicit graph_writer(rsp_cudnn_graph &plan) : shape(plan.shape), graph(plan.graph) {
        graph.set_io_data_type(shape.type == RSP_BF16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
            .set_intermediate_data_type(fe::DataType_t::FLOAT)
            .set_compute_data_type(fe::DataType_t::FLOAT);
        for (int operand = RSP_CUDNN_TENSORS; operand < RSP_OPERANDS; operand++)
            if (rsp_uses(&shape, operand)) tables[operand] = table(operand);
    }

    void forward() {
        auto options = masked(fe::graph::SDPA_attributes().set_generate_stats(true));
        const tensor q = input(RSP_CUDNN_Q), k = input(RSP_CUDNN_K), v = input(RSP_CUDNN_V);
        const auto [out, lse] = graph.sdpa(q, k, v, options);
        lay_out(out->set_output(true), RSP_CUDNN_OUT);
        lay_out(lse->set_output(true), RSP_CUDNN_LSE);
    }

    void backward() {
        auto options = masked(fe::graph::SDPA_backward_attributes());
        /* Without these, the workspace is as if every tile had all the rows. */
        if (shape.packing == RSP_RAGGED)
            options.set_max_total_seq_len_q(shape.queries).set_max_total_seq_len_kv(shape.keys);
        const tensor q = input(RSP_CUDNN_Q), k = input(RSP_CUDNN_K), v = input(RSP_CUDNN_V);
        const tensor out = input(RSP_CUDNN_OUT), d_out = input(RSP_CUDNN_D_OUT), lse = input(RSP_CUDNN_LSE);
        const auto [dq, dk, dv] = graph.sdpa_backward(q, k, v, out, d_out, lse, options);
        lay_out(dq->set_output(true), RSP_CUDNN_DQ);
        lay_out(dk->set_output(true), RSP_CUDNN_DK);
        lay_out(dv->set_output(true), RSP_CUDNN_DV);
    }

  private:
    const rsp_cudnn_shape &shape;
    fe::graph::Graph &graph;
    tensor tables[RSP_OPERANDS];

    tensor table(int operand) {
        const bool offsets = operand >= RSP_OFFSETS;
        return graph.tensor(fe::graph::Tensor_attributes()
                                .set_uid(id_of(operand))
                                .set_dim({shape.batch + offsets, 1, 1, 1})
                                .set_stride({1, 1, 1, 1})
                                .set_data_type(offsets ? fe::DataType_t::INT64 : fe::DataType_t::INT32));
    }

    void lay_out(fe::graph::Tensor_attributes &attributes, int operand) {
        const rsp_extent extent = rsp_extent_of(&shape, operand);
        attributes.set_uid(id_of(operand))
            .set_dim({std::begin(extent.sizes), std::end(extent.sizes)})
            .set_stride({std::begin(extent.strides), std::end(extent.strides)});
        if (operand == RSP_CUDNN_LSE) attributes.set_data_type(fe::DataType_t::FLOAT);
        if (shape.packing == RSP_RAGGED)
            attributes.set_ragged_offset(tables[RSP_OFFSETS + rsp_laid_like(operand)]);
    }

    tensor input(int operand) {
        fe::graph::Tensor_attributes attributes;
        lay_out(attributes, operand);
        return graph.tensor(attributes);
    }

    /* cuDNN's left bound counts the diagonal. A square has one diagonal, and top left is its usual name. */
    template <typename Options> Options masked(Options options) {
        options.set_attn_scale(shape.scale);
        if (shape.packing != RSP_WHOLE)
            options.set_padding_mask(true)
                .set_seq_len_q(tables[RSP_QUERY_LENGTHS])
                .set_seq_len_kv(tables[RSP_KEY_LENGTHS]);
        const bool square = shape.packing == RSP_WHOLE && shape.queries == shape.keys;
        if (shape.causal)
            options
                .set_diagonal_alignment(square ? fe::DiagonalAlignment_t::TOP_LEFT
                                               : fe::DiagonalAlignment_t::BOTTOM_RIGHT)
                .set_diagonal_band_right_bound(0);
        if (shape.left >= 0) options.set_diagonal_band_left_bound(static_cast<int>(shape.left + 1));
        return options;
    }
};

rsp_status build(rsp_cudnn_handle &cudnn, rsp_cudnn_graph &plan, int64_t &workspace_bytes) {
    const rsp_cudnn_shape &s = plan.shape;
    plan.graph.set_sm_version(cudnn.capability);
    if (cudnn.properties) plan.graph.set_device_properties(cudnn.properties);
    graph_writer writer(plan);
    s.backward ? writer.backward() : writer.forward();
    fe::error_t error = cudnn.properties ? plan.graph.build({fe::HeurMode_t::A})
                                         : plan.graph.build(cudnn.handle, {fe::HeurMode_t::A});
    if (error.is_good()) error = plan.graph.get_workspace_size(workspace_bytes);
    if (error.is_good()) return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED,
                    "cuDNN %zu builds no %s kernel on sm_%d for %" PRId64 " tiles in %" PRId64 " by %" PRId64
                    " rows, with %" PRId64 " heads over %" PRId64 " of sizes %" PRId64 " and %" PRId64 ": %s",
                    cudnnGetVersion(), s.backward ? "backward" : "forward", cudnn.capability, s.batch,
                    s.queries, s.keys, s.heads, s.kv_heads, s.dim, s.value_dim, error.get_message().c_str());
}

template <typename SetUp> rsp_status create(int capability, rsp_cudnn_handle **cudnn, SetUp set_up) {
    *cudnn = nullptr;
    if (cudnnGetVersion() < OLDEST_CUDNN)
        return RSP_FAIL(RSP_UNSUPPORTED, "cuDNN is version %zu, but must be %zu or later", cudnnGetVersion(),
                        OLDEST_CUDNN);
    return guarded([&] {
        *cudnn = new rsp_cudnn_handle;
        (*cudnn)->capability = capability;
        return set_up(**cudnn);
    });
}

} // namespace

rsp_status rsp_cudnn_handle_create(cudaStream_t stream, int capability, rsp_cudnn_handle **cudnn) {
    return create(capability, cudnn, [&](rsp_cudnn_handle &made) {
        RSP_TRY(check(cudnnCreate(&made.handle), "cudnnCreate"));
        return check(cudnnSetStream(made.handle, stream), "cudnnSetStream");
    });
}

rsp_status rsp_cudnn_handle_describe(const char *properties, int capability, rsp_cudnn_handle **cudnn) {
    return create(capability, cudnn, [&](rsp_cudnn_handle &made) {
        made.properties = std::make_shared<fe::DeviceProperties>();
        fe::error_t error = made.properties->deserialize({properties, properties + std::strlen(properties)});
        return error.is_good() ? RSP_OK
                               : RSP_FAIL(RSP_INVALID, "cuDNN refuses the GPU's description: %s",
                                          error.get_message().c_str());
    });
}

rsp_status rsp_cudnn_handle_destroy(rsp_cudnn_handle *cudnn) {
    cudnnHandle_t handle = cudnn ? cudnn->handle : nullptr;
    delete cudnn;
    return handle ? check(cudnnDestroy(handle), "cudnnDestroy") : RSP_OK;
}

rsp_status rsp_cudnn_graph_build(rsp_cudnn_handle *cudnn, const rsp_cudnn_shape *shape,
                                 const rsp_cudnn_graph **plan, int64_t *workspace_bytes) {
    return guarded([&] {
        std::list<rsp_cudnn_graph> made(1);
        made.front().shape = *shape;
        RSP_TRY(build(*cudnn, made.front(), *workspace_bytes));
        *plan = &made.front();
        cudnn->plans.splice(cudnn->plans.end(), made);
        return RSP_OK;
    });
}

rsp_status rsp_cudnn_graph_run(rsp_cudnn_handle *cudnn, const rsp_cudnn_graph *plan,
                               void *const operands[RSP_OPERANDS], void *workspace) {
    return guarded([&] {
        std::unordered_map<int64_t, void *> pointers;
        for (int operand = 0; operand < RSP_OPERANDS; operand++)
            if (rsp_uses(&plan->shape, operand)) pointers[id_of(operand)] = operands[operand];
        fe::error_t error = plan->graph.execute(cudnn->handle, pointers, workspace);
        return error.is_good()
                   ? RSP_OK
                   : RSP_FAIL(RSP_SYSTEM, "cuDNN's attention failed: %s", error.get_message().c_str());
    });
}
