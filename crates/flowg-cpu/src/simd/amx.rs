//! Intel's matrix tiles, for exact matmuls of bytes. A tile of weights is sixteen steps of a panel, as they lie.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

use super::Line;

/// The rows, the steps and the columns of a tile.
pub(crate) const SIDE: usize = 16;

/// Proof that this process may use the tiles.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx(());

/// Linux lends the tiles' registers only to a process that has asked for them.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_PRCTL: i64 = 158;
    const REQUEST_PERMISSION: u64 = 0x1023;
    const TILE_DATA: u64 = 18;
    let status: i64;
    // SAFETY: this system call takes no address, and changes only the registers named here.
    unsafe {
        asm!("syscall", inlateout("rax") ARCH_PRCTL => status, in("rdi") REQUEST_PERMISSION, in("rsi") TILE_DATA,
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    status == 0
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// Palette 1, with eight tiles of sixteen rows of 64 bytes.
static SHAPES: [u8; 64] = {
    let (mut bytes, mut tile) = ([0; 64], 0);
    bytes[0] = 1;
    while tile < 8 {
        (bytes[16 + 2 * tile], bytes[48 + tile]) = (64, SIDE as u8);
        tile += 1;
    }
    bytes
};

impl Amx {
    /// For a processor that has AVX-512, and so the leaf that is asked here.
    pub(super) fn detect() -> Option<Self> {
        const TILES_AND_INT8: u32 = 0b11 << 24;
        (__cpuid_count(7, 0).edx & TILES_AND_INT8 == TILES_AND_INT8 && is_permitted()).then_some(Self(()))
    }

    /// Multiplies `rows` dense rows of unsigned bytes by two panels of signed ones, and overwrites two vectors in each row
    /// of `sums`. The rows are a multiple of two tiles, and the steps a multiple of one. Meanwhile it asks for the
    /// memory that follows `ahead`.
    pub(crate) fn multiply(
        self,
        left: &[u8],
        rows: usize,
        panels: [&[u8]; 2],
        sums: &mut [Line],
        pitch: usize,
        mut ahead: *const u8,
    ) {
        let steps = panels[0].len() / 64;
        assert!(rows > 0 && rows.is_multiple_of(2 * SIDE) && steps > 0 && steps.is_multiple_of(SIDE));
        assert!(left.len() / rows >= 4 * steps && panels[1].len() >= 64 * steps);
        assert!(sums.len() >= (rows - 1).saturating_mul(pitch).saturating_add(2));
        for row in (0..rows).step_by(2 * SIDE) {
            let (left, sums) = (left[row * 4 * steps..].as_ptr(), sums[row * pitch..].as_mut_ptr());
            // SAFETY: the token shows that tiles may be used, and compiled code keeps nothing in them. By the assertions
            // above, every row of every tile lies inside the slice that it is loaded from or stored to.
            unsafe {
                asm!(
                    "test {row}, {row}", "jnz 3f", "ldtilecfg [{shapes}]",
                    "3:", "tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3",
                    "2:",
                    "tileloadd tmm4, [{upper} + {across}]", "tileloadd tmm6, [{first} + {line}]", "tdpbusd tmm0, tmm4, tmm6",
                    "tileloadd tmm7, [{second} + {line}]", "tdpbusd tmm1, tmm4, tmm7",
                    "tileloadd tmm5, [{lower} + {across}]", "tdpbusd tmm2, tmm5, tmm6", "tdpbusd tmm3, tmm5, tmm7",
                    ".rept 8", "prefetcht1 [{ahead}]", "add {ahead}, 64", ".endr",
                    "add {upper}, 64", "add {lower}, 64", "add {first}, 1024", "add {second}, 1024",
                    "dec {count}", "jnz 2b",
                    "tilestored [{sums} + {pitch}], tmm0", "tilestored [{sums} + {pitch} + 64], tmm1",
                    "mov {count}, {pitch}", "shl {count}, 4", "add {sums}, {count}",
                    "tilestored [{sums} + {pitch}], tmm2", "tilestored [{sums} + {pitch} + 64], tmm3",
                    row = in(reg) row, shapes = in(reg) SHAPES.as_ptr(), line = in(reg) 64usize,
                    upper = inout(reg) left => _, lower = inout(reg) left.add(SIDE * 4 * steps) => _, across = in(reg) 4 * steps,
                    first = inout(reg) panels[0].as_ptr() => _, second = inout(reg) panels[1].as_ptr() => _,
                    count = inout(reg) steps / SIDE => _, ahead = inout(reg) ahead,
                    sums = inout(reg) sums => _, pitch = in(reg) 64 * pitch,
                    options(nostack),
                );
            }
        }
        // SAFETY: as above. Tiles that are in use make every switch of threads slower.
        unsafe { asm!("tilerelease", options(nomem, nostack)) };
    }
}
