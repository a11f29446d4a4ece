;; What WebAssembly has no instruction for. A word #X stands for a vector of four X: floats, or integers after #i.

;; e^r × 2^n, for r within ln(2) / 2 of zero and a whole n. Two factors reach both the subnormals and infinity.
(func $scaled (param $r v128) (param $n v128) (result v128) (local $half v128)
  #0.000198412698 local.get $r f32x4.mul #0.00138888889 f32x4.add local.get $r f32x4.mul #0.00833333333 f32x4.add
  local.get $r f32x4.mul #0.0416666667 f32x4.add local.get $r f32x4.mul #0.166666667 f32x4.add
  local.get $r f32x4.mul #0.5 f32x4.add local.get $r f32x4.mul #1 f32x4.add local.get $r f32x4.mul #1 f32x4.add
  ;; Adding 1.5 × 2^23 leaves a whole number in the low bits.
  local.get $n #12582912 f32x4.add #i1262485504 i32x4.sub local.tee $n
  i32.const 1 i32x4.shr_s local.tee $half #i127 i32x4.add i32.const 23 i32x4.shl f32x4.mul
  local.get $n local.get $half i32x4.sub #i127 i32x4.add i32.const 23 i32x4.shl f32x4.mul)

;; pmin and pmax keep a NaN in their first operand.
(func $exp (param $x v128) (result v128) (local $n v128)
  local.get $x #-110 f32x4.pmax #90 f32x4.pmin local.tee $x
  local.get $x #1.44269504 f32x4.mul f32x4.nearest local.tee $n #0.693359375 f32x4.mul f32x4.sub
  local.get $n #0.000212194440 f32x4.mul f32x4.add
  local.get $n call $scaled)

(func $exp2 (param $x v128) (result v128) (local $n v128)
  local.get $x #-160 f32x4.pmax #130 f32x4.pmin local.tee $x
  local.get $x f32x4.nearest local.tee $n f32x4.sub #0.693147181 f32x4.mul
  local.get $n call $scaled)

;; Kernels take a series near zero, where this cancels.
(func $tanh (param $x v128) (result v128)
  #1 #2 local.get $x local.get $x f32x4.add call $exp #1 f32x4.add f32x4.div f32x4.sub)

(func $rsqrt (param $x v128) (result v128)
  #1 local.get $x f32x4.sqrt f32x4.div)

;; Of a positive finite number m × 2^e: e ln(2) + 2 atanh((m - 1) / (m + 1)), with m within a factor of √2 of 1.
(func $wide_log (param $x f32) (result f64) (local $bits i64) (local $e i64) (local $s f64) (local $q f64)
  local.get $x f64.promote_f32 i64.reinterpret_f64 local.tee $bits
  i64.const 0x3fe6a09e667f3bcd i64.sub i64.const 52 i64.shr_s local.set $e
  local.get $bits local.get $e i64.const 52 i64.shl i64.sub f64.reinterpret_i64 local.tee $s
  f64.const 1 f64.sub local.get $s f64.const 1 f64.add f64.div local.tee $s local.get $s f64.mul local.tee $q
  f64.const 0.15384615384615385 f64.mul f64.const 0.18181818181818182 f64.add
  local.get $q f64.mul f64.const 0.2222222222222222 f64.add local.get $q f64.mul f64.const 0.2857142857142857 f64.add
  local.get $q f64.mul f64.const 0.4 f64.add local.get $q f64.mul f64.const 0.6666666666666666 f64.add
  local.get $q f64.mul f64.const 2 f64.add local.get $s f64.mul
  local.get $e f64.convert_i64_s f64.const 0.6931471805599453 f64.mul f64.add)

;; The square root is NaN where the logarithm is, and infinite where it is.
(func $log (param $x f32) (result f32)
  local.get $x call $wide_log f32.demote_f64
  f32.const -inf local.get $x f32.sqrt local.get $x f32.const 0 f32.eq select
  local.get $x f32.const 0 f32.gt local.get $x f32.const inf f32.lt i32.and select)

;; Kernels settle all but a positive finite base.
(func $pow (param $x f32) (param $y f32) (result f32) (local $t f64) (local $n f64)
  local.get $x call $wide_log local.get $y f64.promote_f32 f64.mul f64.const -110 f64.max f64.const 90 f64.min local.tee $t
  local.get $t f64.const 1.4426950408889634 f64.mul f64.nearest local.tee $n f64.const 0.6931471805599453 f64.mul f64.sub
  f32.demote_f64 f32x4.splat local.get $n f32.demote_f64 f32x4.splat call $scaled f32x4.extract_lane 0)

;; The two halves of a word, as the first two floats.
(func $unpack_halves (param $word i32) (result v128) (local $halves v128) (local $size v128)
  local.get $word i32x4.splat i32x4.extend_low_i16x8_u local.tee $halves
  #i32767 v128.and local.tee $size i32.const 13 i32x4.shl #i2004877312 f32x4.mul
  local.get $size #i31743 i32x4.gt_s #inf v128.and v128.or
  local.get $halves #i32768 v128.and i32.const 16 i32x4.shl v128.or)

;; The nearest half, ties to even.
(func $half (param $x f32) (result i32) (local $size i32)
  local.get $x f32.abs i32.reinterpret_f32 local.set $size
  i32.const 0x7e00 i32.const 0x7c00 local.get $size i32.const 0x7f800000 i32.gt_u select
  local.get $x f32.abs f32.const 0x1p24 f32.mul f32.nearest i32.trunc_sat_f32_u
  local.get $size i32.const 0x37fff001 i32.sub local.get $size i32.const 13 i32.shr_u i32.const 1 i32.and i32.add
  i32.const 13 i32.shr_u
  local.get $size i32.const 0x38800000 i32.lt_u select
  local.get $size i32.const 0x477ff000 i32.ge_u select
  local.get $x i32.reinterpret_f32 i32.const 16 i32.shr_u i32.const 0x8000 i32.and i32.or)

(func $pack_halves (param $pair v128) (result i32)
  local.get $pair f32x4.extract_lane 0 call $half
  local.get $pair f32x4.extract_lane 1 call $half i32.const 16 i32.shl i32.or)
