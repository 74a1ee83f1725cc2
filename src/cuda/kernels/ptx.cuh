/* Every instruction that the kernels use, under the hardware's name. tests/cuda/emulator/emulated_ptx.h has
 * the same for a CPU. */
#ifndef RSP_CUDA_KERNELS_PTX_CUH
#define RSP_CUDA_KERNELS_PTX_CUH

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

template <typename T> DEVICE T &shared_memory() {
    extern __shared__ __align__(1024) char bytes[];
    return *reinterpret_cast<T *>(bytes);
}

DEVICE uint32_t shared_address(const void *p) { return static_cast<uint32_t>(__cvta_generic_to_shared(p)); }

/* ---- Numbers ---- */

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

static DEVICE uint32_t pack(float low, float high) {
    uint32_t both;
    asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

DEVICE void red_add(float *to, float a, float b) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(a), "f"(b) : "memory");
#else
    asm volatile("red.global.add.f32 [%0], %1;\nred.global.add.f32 [%0+4], %2;" ::"l"(to), "f"(a), "f"(b)
                 : "memory");
#endif
}

/* ---- From sm_80 on ---- */

/* 16 bytes, or zeros unless `valid`. They are there after cp_async_wait and a barrier. */
DEVICE void cp_async(void *to, const void *from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

DEVICE void cp_async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/* Four 8 by 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8, and gets of each matrix, or of
 * its transpose, row l / 4, columns 2 (l % 4) and the next. */
DEVICE void ldmatrix(uint32_t (&m)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void ldmatrix_transposed(uint32_t (&m)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* d[16, 8] += a[16, 16] b[16, 8]. `a` is four matrices: top left, bottom left, top right, bottom right. `b0`
 * and `b1` are the transposes of b's top and bottom. */
static DEVICE void mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* ---- Hopper: barriers ---- */

/* A phase ends when `count` arrivals and all announced bytes have come. Waiting for parity 1 passes at once
 * on a new barrier, which is how a producer finds its slots empty at first. */
DEVICE void mbarrier_init(uint64_t *barrier, int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count)
                 : "memory");
}

DEVICE void mbarrier_arrive(uint64_t *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE void mbarrier_expect(uint64_t *barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(bytes)
                 : "memory");
}

/* No wait takes more than a few tiles' time. After three ticks of the timer's upper half, which is 9 to 13
 * seconds, this ends the kernel with an error. A producer waits here until its consumers have passed their
 * last named barrier, so those are bounded too. */
DEVICE void mbarrier_wait(uint64_t *barrier, unsigned parity) {
    asm volatile("{\n"
                 ".reg .pred p;\n"
                 ".reg .s32 start, ticks;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                 "@p bra DONE;\n"
                 "mov.u32 start, %%globaltimer_hi;\n"
                 "AGAIN:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                 "@p bra DONE;\n"
                 "mov.u32 ticks, %%globaltimer_hi;\n"
                 "sub.s32 ticks, ticks, start;\n"
                 "setp.lt.s32 p, ticks, 3;\n"
                 "@p bra AGAIN;\n"
                 "trap;\n"
                 "DONE:\n"
                 "}" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

DEVICE void barrier_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int N> DEVICE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N> DEVICE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

/* ---- Hopper: stores that wgmma or TMA will read. They need fence_proxy_async before a barrier. ---- */

DEVICE void st_shared(float *to, float value) { *to = value; }

/* The reverse of ldmatrix. */
DEVICE void stmatrix(void *row, const uint32_t *m) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
        "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
        : "memory");
}

DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* ---- Hopper: TMA. Outside the tensor it loads zeros, which count as bytes, and adds nothing. ---- */

DEVICE void tma_load(void *to, const CUtensorMap *map, int column, int head, int token, uint64_t *barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, "
                 "{%2, %3, %4}], "
                 "[%5];" ::"r"(shared_address(to)),
                 "l"(map), "r"(column), "r"(head), "r"(token), "r"(shared_address(barrier))
                 : "memory");
}

DEVICE void tma_reduce_add(const CUtensorMap *map, int column, int head, int token, const void *from) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            map),
        "r"(column), "r"(head), "r"(token), "r"(shared_address(from))
        : "memory");
}

DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEVICE void tma_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

/* ---- Hopper: wgmma. GEMMs are queued. Their registers and shared memory belong to the tensor cores until
 * wgmma_wait leaves at most N later groups pending. pin_registers keeps the compiler from moving a use across
 * it. ---- */

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory");
}

template <int N> DEVICE void pin_registers(float (&d)[N]) {
    UNROLL
    for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}

template <int N> DEVICE void pin_registers(uint32_t (&a)[N]) {
    UNROLL
    for (int i = 0; i < N; i++) asm volatile("" : "+r"(a[i])::"memory");
}

/* clang-format off */
#define D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define D24 D8(0), D8(8), D8(16)
#define D32 D24, D8(24)
#define D40 D32, D8(32)
#define D48 D40, D8(40)
#define D64 D48, D8(48), D8(56)
#define R24 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23"
#define R32 R24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define R40 R32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define R48 R40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define R64 R48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(COLUMNS) "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." PTX_TYPE "." PTX_TYPE

/* d[64, 2 N] (+)= a[64, 16] b[16, 2 N], by four warps, from descriptors of shared memory. The macro's last
 * arguments are the numbers of the operands that follow d. */
#define WGMMA_SS(N, COLUMNS, A, B, ADD, TRANSPOSE)                                                       \
    template <int TRANSPOSED> static DEVICE void wgmma_ss(float (&d)[N], uint64_t a, uint64_t b, int add) { \
        asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #ADD ", 0;\n"                                  \
                     WGMMA(COLUMNS) " {" R##N "}, %" #A ", %" #B ", p, 1, 1, %" #TRANSPOSE ", %" #TRANSPOSE ";\n}" \
                     : D##N : "l"(a), "l"(b), "r"(add), "n"(TRANSPOSED));                                \
    }
WGMMA_SS(24, 48, 24, 25, 26, 27)
WGMMA_SS(32, 64, 32, 33, 34, 35)
WGMMA_SS(40, 80, 40, 41, 42, 43)
WGMMA_SS(48, 96, 48, 49, 50, 51)
WGMMA_SS(64, 128, 64, 65, 66, 67)

/* d += a b, with `a` in registers as for mma, and b transposed. */
#define WGMMA_RS(N, COLUMNS, OPERANDS)                                                                   \
    static DEVICE void wgmma_rs(float (&d)[N], const uint32_t *a, uint64_t b) {                          \
        asm volatile("{\n.reg .pred p;\nsetp.eq.b32 p, 0, 0;\n"                                          \
                     WGMMA(COLUMNS) " {" R##N "}, " OPERANDS ", p, 1, 1, 1;\n}"                          \
                     : D##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                       \
    }
WGMMA_RS(32, 64, "{%32,%33,%34,%35}, %36")
WGMMA_RS(64, 128, "{%64,%65,%66,%67}, %68")
/* clang-format on */

#endif
