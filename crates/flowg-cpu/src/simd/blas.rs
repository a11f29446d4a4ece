//! Accelerate's `sgemm`, the only way to the matrix unit of Apple's processors.
#![allow(unsafe_code)]

use std::ffi::c_int;

/// CBLAS's numbers for row-major matrices, and for one that is not transposed.
const ROW_MAJOR: c_int = 101;
const AS_IT_IS: c_int = 111;

/// The order, two transpositions, `m`, `n`, `k`, alpha, `a` and `b` with their pitches, beta, and `c` with its pitch.
#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    c_int, c_int, c_int, c_int, c_int, c_int, f32, *const f32, c_int, *const f32, c_int, f32, *mut f32, c_int,
);

#[cfg(all(target_os = "macos", target_arch = "aarch64"))]
#[link(name = "Accelerate", kind = "framework")]
#[rustfmt::skip]
unsafe extern "C" {
    fn cblas_sgemm(
        order: c_int, of_a: c_int, of_b: c_int, m: c_int, n: c_int, k: c_int, alpha: f32,
        a: *const f32, lda: c_int, b: *const f32, ldb: c_int, beta: f32, c: *mut f32, ldc: c_int,
    );
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(any(test, all(target_os = "macos", target_arch = "aarch64"))), allow(dead_code))]
pub(crate) struct Blas(Sgemm);

impl Blas {
    #[cfg(target_arch = "aarch64")]
    pub(super) fn of_the_system() -> Option<Self> {
        #[cfg(target_os = "macos")]
        return Some(Self(cblas_sgemm));
        #[cfg(not(target_os = "macos"))]
        None
    }

    /// Sets `sums` to `left × right`, or unless they are `fresh` adds that. All are dense and row-major.
    ///
    /// # Panics
    /// If their lengths are not those of matrices with this depth.
    pub(crate) fn multiply(self, left: &[f32], right: &[f32], depth: usize, sums: &mut [f32], fresh: bool) {
        let (rows, columns) = (left.len() / depth, right.len() / depth);
        assert_eq!(sums.len(), rows * columns);
        let [m, n, k] = [rows, columns, depth].map(|len| c_int::try_from(len).expect("a block is small"));
        let (a, b, beta, c) = (left.as_ptr(), right.as_ptr(), if fresh { 0.0 } else { 1.0 }, sums.as_mut_ptr());
        // SAFETY: the function is CBLAS's, and each matrix lies within its slice.
        unsafe { (self.0)(ROW_MAJOR, AS_IT_IS, AS_IT_IS, m, n, k, 1.0, a, k, b, n, beta, c, n) }
    }

    /// The definition of `sgemm` for such arguments, where there is no library.
    #[cfg(test)]
    pub(crate) fn by_definition() -> Self {
        #[rustfmt::skip]
        unsafe extern "C" fn sgemm(
            _: c_int, _: c_int, _: c_int, m: c_int, n: c_int, k: c_int, alpha: f32,
            a: *const f32, lda: c_int, b: *const f32, ldb: c_int, beta: f32, c: *mut f32, ldc: c_int,
        ) {
            for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
                // SAFETY: the caller gives matrices of these sizes and pitches.
                unsafe {
                    let sum: f32 = (0..k).map(|l| *a.add((i * lda + l) as usize) * *b.add((l * ldb + j) as usize)).sum();
                    let at = c.add((i * ldc + j) as usize);
                    *at = alpha * sum + if beta == 0.0 { 0.0 } else { beta * *at };
                }
            }
        }
        Self(sgemm)
    }
}
