// The scales of blockwise.py, and its rounding for 16 x 128 values that a warp holds as two Fragments.

using u8 = unsigned char;

DEVICE u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Two neighbouring exponents, as a pair of powers of two.
DEVICE u32 load_powers(const u8* exponents) {
  return __byte_perm(__ldg((const unsigned short*)exponents), 0, 0x4140) << 7;
}

DEVICE u32 divide_powers(u32 a, u32 b) { return multiply_pairs(a, 0x7f007f00 - b); }

// The larger magnitude of each half, with an arbitrary sign.
DEVICE u32 larger_pair(u32 a, u32 b) {
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Of the lane's upper (0) or lower (1) row, which four lanes share.
DEVICE float largest_in_row(const Fragment (&x)[2], int row) {
  u32 pair = 0;
  UNROLL for (int i = row; i < 32; i += 2) pair = larger_pair(pair, x[i / 16].pairs[i % 16]);
  UNROLL for (int i = 1; i < 4; i *= 2) pair = larger_pair(pair, __shfl_xor_sync(~0u, pair, i));
  return fmaxf(fabsf(unpack(pair, 0)), fabsf(unpack(pair, 1)));
}

// The carry comes once the mantissa is above that of 448, which is 1.75 x 2^8.
DEVICE u32 scale_exponent(float largest) {
  return max(int(__float_as_uint(largest) + 0x1fffff >> 23) - 8, LEAST_EXPONENT);
}

// To a swizzled box of 16 rows, each times its factor: a power of two, or NaN.
DEVICE void write_e4m3(u32 box, const Fragment (&x)[2], const float (&factors)[2]) {
  u32 row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  UNROLL for (int i = 0; i < 32; i++) {
    u32 pair = multiply_pairs(x[i / 16].pairs[i % 16], pack(factors[i % 2], factors[i % 2]));
    u32 to = box + row * 128 + (i / 4 ^ row) * 16 + column + (i % 2 * 8 * 128 + i / 2 % 2 * 8);
    PTX("{ .reg .b16 two; cvt.rn.satfinite.e4m3x2.f32 two, %2, %1; st.shared.b16 [%0], two; }"
        ::"r"(to), "f"(unpack(pair, 0)), "f"(unpack(pair, 1)));
  }
}
