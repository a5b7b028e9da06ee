// Names for the Hopper instructions that gemm_sm90.cu uses. Shared memory is addressed by 32-bit offsets.

using u32 = unsigned;
using u64 = unsigned long long;
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

// Tells the compiler that a warp shares x, so that addresses derived from it stay in uniform registers.
DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

// True in one lane of the warp, always the same one.
DEVICE bool elected() {
  u32 result;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(result));
  return result;
}

DEVICE u32 pack(float low, float high) {
  u32 pair;
  if (HALF_OUTPUT)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float unpack(u32 pair, int high) {
  float x = __uint_as_float(high ? pair & 0xffff0000u : pair << 16);
  if (HALF_OUTPUT) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)(pair >> 16 * high)));
  return x;
}

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE void sync_cluster() { PTX("barrier.cluster.arrive; barrier.cluster.wait;" ::); }

// Orders this warp's accesses to shared memory before those of the copy engine (TMA).
DEVICE void fence_for_tma() {
  PTX("fence.proxy.async.shared::cta;" ::);
  __syncwarp();
}

struct Barrier {
  u32 address;
  DEVICE Barrier operator[](u32 i) const { return {address + 8 * i}; }
  DEVICE void init(int count) { PTX("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count)); }
  DEVICE void expect(int bytes) {
    PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes));
  }
  DEVICE void arrive() { PTX("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address)); }
  DEVICE void arrive_in(u32 block) {
    PTX("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
        ::"r"(address), "r"(block));
  }
  // Writes a word to the shared memory of `block`, and completes a phase of that block's barrier.
  DEVICE void send_to(u32 block, u32 to, int word) {
    PTX("{ .reg .b32 a, b; mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 b, %1, %2;"
        "mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [b], 4;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [a], %3, [b]; }"
        ::"r"(to), "r"(address), "r"(block), "r"(word));
  }
  DEVICE void wait(u32 parity) {
    PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
        ::"r"(address), "r"(parity));
  }
};

// Where a box starts, and the row at which it is cut off: loads give zeros from there on, and stores stop.
// TMA sees a matrix as overlapping windows of FAR rows, and this picks the window that ends at the cut.
constexpr int FAR = 1 << 30;
struct Box {
  int column, row, window;
  DEVICE Box(int top, int left, int end) : column(left), row(FAR - end + top), window(end) {}
};

// A tensor map. Boxes that are 128 bytes wide lie swizzled in shared memory.
struct alignas(64) Matrix {
  u64 opaque[16];
#define BOX_AT(shared) "l"(this), "r"(at.column), "r"(at.row), "r"(at.window), "r"(FAR), "r"(shared)
#define PLACE "[%0, {%1, %2, %3, %4}]"
#define LOAD "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
  DEVICE void load(Box at, u32 to, Barrier done, bool to_both_blocks = false) const {
    if (to_both_blocks)
      PTX(LOAD ".multicast::cluster [%5], " PLACE ", [%6], 3;" ::BOX_AT(to), "r"(done.address));
    else
      PTX(LOAD " [%5], " PLACE ", [%6];" ::BOX_AT(to), "r"(done.address));
  }
  DEVICE void store(Box at, u32 from, bool add) const {
    if (add)
      PTX("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group "
          PLACE ", [%5];" ::BOX_AT(from));
    else
      PTX("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group " PLACE ", [%5];" ::BOX_AT(from));
    PTX("cp.async.bulk.commit_group;" ::);
  }
};

// A warp's 16 x 64 two-byte values in accumulator order: pair i of a lane lies in row lane / 4 + 8 * (i % 2),
// at column 8 * (i / 2) + 2 * (lane % 4).
struct Fragment {
  u32 pairs[16];
  DEVICE static u32 offset(int i) {
    u32 lane = threadIdx.x % 32;
    return lane % 16 * 128 + ((i / 2 + lane / 16) ^ lane % 8) * 16;
  }
#define FOUR(mode) mode(pairs[i]), mode(pairs[i + 1]), mode(pairs[i + 2]), mode(pairs[i + 3])
  DEVICE void read(u32 box) {
    UNROLL for (int i = 0; i < 16; i += 4)
      PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
          : FOUR("=r") : "r"(box + offset(i)));
  }
  DEVICE void write(u32 box) const {
    UNROLL for (int i = 0; i < 16; i += 4)
      PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
          ::FOUR("r"), "r"(box + offset(i)));
  }
  DEVICE void write_transposed(u32 box) const {
    u32 lane = threadIdx.x % 32, to = box + (lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16;
    UNROLL for (int i = 0; i < 16; i += 4)
      PTX("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
          ::FOUR("r"), "r"(to + 128 * i));
  }
};

// The same order for 16 x 32 floats.
DEVICE void write_floats(u32 box, const float* values) {
  u32 row = threadIdx.x % 32 / 4, column = threadIdx.x % 4;
  UNROLL for (int i = 0; i < 8; i++) {
    u32 to = box + (row + i % 2 * 8) * 128 + ((i / 2 * 2 + column / 2) ^ row) * 16 + column % 2 * 8;
    PTX("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(values[2 * i]), "f"(values[2 * i + 1]));
  }
}

// wgmma's descriptor for one quarter of the depth of adjacent 64-row boxes. Its fields count 16 bytes:
// the start, the distance between boxes (512) and between groups of 8 rows (64). Bit 62 selects the swizzle.
DEVICE u64 operand(u32 start, bool transposed, int quarter) {
  u32 low = start + (transposed ? quarter * 128 + (512 << 16) : quarter * 2 + (1 << 16));
  return 1ull << 62 | 64ull << 32 | low;
}
