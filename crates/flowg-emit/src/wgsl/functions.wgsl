// A constant infinity or NaN is an error, and a call is never a constant.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }

// pack2x16float may round either way, and is undefined past the largest half.
fn half_bits(x: f32) -> u32 {
  let size = bitcast<u32>(x) & 0x7fffffffu;
  let normal = (size - 0x37fff001u + ((size >> 13u) & 1u)) >> 13u;
  let finite = select(normal, u32(round(abs(x) * 16777216.0)), size < 0x38800000u);
  let bits = select(finite, select(0x7c00u, 0x7e00u, size > 0x7f800000u), size >= 0x477ff000u);
  return bits | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

// unpack2x16float may flush subnormal halves, as the scales of many quantized weights are.
fn floats_of(word: u32) -> vec2<f32> {
  let halves = vec2(word, word >> 16u);
  let size = vec2<f32>(halves & vec2(0x3ffu)) * 0x1p-24f;
  let subnormal = bitcast<vec2<f32>>(bitcast<vec2<u32>>(size) | ((halves & vec2(0x8000u)) << vec2(16u)));
  return select(unpack2x16float(word), subnormal, (halves & vec2(0x7c00u)) == vec2(0u));
}

// Comparisons may assume that there is no NaN.
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }

// exp may lose a NaN.
fn exp_of(x: f32) -> f32 { return select(exp(x), x, (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u); }

// So may exp2.
fn exp2_of(x: f32) -> f32 { return select(exp2(x), x, (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u); }

// log is undefined for all but positive finite numbers.
fn log_of(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  let special = select(select(0x7fc00000u, bits, bits == 0x7f800000u), 0xff800000u, (bits << 1u) == 0u);
  return select(bitcast<f32>(special), log(x), bits - 1u < 0x7f7fffffu);
}
