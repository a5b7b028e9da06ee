// The instructions that the KDA kernels need beyond sm90.cuh. _sm90.py spells out the WGMMA macros.
//
// A warp holds 16 rows of a matrix. Value 2 i + e of a lane, or half e of its pair i, lies in row
// lane / 4 + 8 * (i % 2), at column 8 * (i / 2) + 2 * (lane % 4) + e.

extern __shared__ __align__(1024) char shared_memory[];

// Shared memory starts after the KiB that the driver keeps. As a constant, that takes no registers.
DEVICE u32 shared_address(u32 offset) { return 1024 + offset; }

DEVICE void check_shared_address() {
  if (__cvta_generic_to_shared(shared_memory) != shared_address(0)) __trap();
}

template <class T = float>
DEVICE T* shared(u32 offset) { return (T*)__cvta_shared_to_generic(shared_address(offset)); }

DEVICE u32 pack_half(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float unpack_half(u32 pair, int high) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)(pair >> 16 * high)));
  return x;
}

// a * b + c, for pairs of bfloat16.
DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// condition ? a : b, which the compiler cannot turn into an index. That would move an array to memory.
DEVICE float either(bool condition, float a, float b) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.f32 %0, %0, %1, p; }"
      : "+f"(a) : "f"(b), "r"(int(condition)));
  return a;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Four 8 x 8 matrices of two-byte values. Each lane gives the offset of one row.
template <bool TRANSPOSED>
DEVICE void read_matrices(u32* to, u32 offset) {
#define MATRICES(kind) PTX("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                           : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(offset)))
  if (TRANSPOSED) MATRICES(".trans"); else MATRICES("");
#undef MATRICES
}

template <bool TRANSPOSED>
DEVICE void write_matrices(const u32* from, u32 offset) {
#define MATRICES(kind) PTX("stmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 [%4], {%0, %1, %2, %3};" \
                           ::"r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]),          \
                           "r"(shared_address(offset)))
  if (TRANSPOSED) MATRICES(".trans"); else MATRICES("");
#undef MATRICES
}

DEVICE u32 transposed(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// One warp's sums[16 x 8] += a[16 x 16] b[16 x 8], in float16 if HALF, else in bfloat16.
template <bool HALF>
DEVICE void mma(float* sums, const u32* a, u32 b_top, u32 b_bottom) {
#define MMA(kind) asm("mma.sync.aligned.m16n8k16.row.col.f32" kind kind ".f32 "                  \
                      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
                      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])               \
                      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_top), "r"(b_bottom))
  if (HALF) MMA(".f16"); else MMA(".bf16");
#undef MMA
}

DEVICE u64 described(u32 offset, bool down) { return operand(shared_address(0) / 16 + offset / 16, down, 0); }

// A warp group's sums[64 x N] = a[64 x 16] b[16 x N] + keep * sums. `a` and `b` are offsets in shared memory,
// where the summed index runs along a row, or down the rows if that operand is DOWN.
template <int N, bool A_DOWN, bool B_DOWN>
DEVICE void wgmma(float* sums, u32 a_offset, u32 b_offset, bool keep = true) {
  u64 a = described(a_offset, A_DOWN), b = described(b_offset, B_DOWN);
  if constexpr (N == 32) WGMMA_SHARED_32;
  if constexpr (N == 64) WGMMA_SHARED_64;
  if constexpr (N == 96) WGMMA_SHARED_96;
}

template <int N, bool B_DOWN>
DEVICE void wgmma(float* sums, const u32* a, u32 b_offset, bool keep = true) {
  u64 b = described(b_offset, B_DOWN);
  if constexpr (N == 64) WGMMA_REGISTERS_64;
  if constexpr (N == 128) WGMMA_REGISTERS_128;
}

// Keeps the compiler from moving work on these registers past the start or the end of a wgmma.
template <int N>
DEVICE void pin(float (&values)[N]) {
  UNROLL for (int i = 0; i < N; i++) PTX("" : "+f"(values[i]) :);
}

template <int N>
DEVICE void pin(u32 (&pairs)[N]) {
  UNROLL for (int i = 0; i < N; i++) PTX("" : "+r"(pairs[i]) :);
}

template <class Word>
DEVICE void forget(Word& x) { PTX("" : "+r"(x) :); }

template <class... Arrays>
DEVICE void begin_products(Arrays&... used) {
  (pin(used), ...);
  PTX("wgmma.fence.sync.aligned;" ::);
}

DEVICE void commit_products() { PTX("wgmma.commit_group.sync.aligned;" ::); }

template <int PENDING = 0, class... Arrays>
DEVICE void await_products(Arrays&... results) {
  PTX("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING));
  (pin(results), ...);
}

// Until this thread's stores have left shared memory.
DEVICE void await_stores() { PTX("cp.async.bulk.wait_group.read 0;" ::); }

DEVICE void prefetch(const Matrix& matrix, Box at) {
  PTX("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
      ::"l"(&matrix), "r"(at.column), "r"(at.row), "r"(at.window), "r"(FAR));
}
