//! What is known of vendors and drivers beyond what they report. Whatever this turns on is still checked at first use.

use ash::vk::DriverId;
use flowg_compile::HalfConversion;

use crate::capabilities::Capabilities;

const AMD: u32 = 0x1002;
const APPLE: u32 = 0x106B;
const INTEL: u32 = 0x8086;
const NVIDIA: u32 = 0x10DE;

/// What tells devices apart.
pub(super) struct Identity {
    pub(super) vendor: u32,
    pub(super) driver: DriverId,
    /// Its smallest subgroups, or 0 if it does not say.
    pub(super) smallest_subgroup: u32,
    /// Whether dot products of signed with unsigned bytes are accelerated, as they are on AMD's cards from RDNA 3 on.
    pub(super) mixed_dot: bool,
}

impl Identity {
    /// Whether the matrices that it lists are hardware, and faster than the plain kernels.
    fn has_good_matrices(&self) -> bool {
        match self.vendor {
            NVIDIA => true,
            // AMD's own drivers emulate them on older cards.
            AMD => self.driver == DriverId::MESA_RADV || self.mixed_dot,
            // Those before Xe2, whose subgroups can be 8, lose time with them.
            INTEL => self.smallest_subgroup >= 16,
            // Lavapipe emulates them, and takes many seconds to compile each kernel that uses them.
            _ => false,
        }
    }

    pub(super) fn adjust(&self, offers: &mut Capabilities) {
        offers.prefers_matrices = self.has_good_matrices();
        offers.few_tiles = matches!(self.vendor, AMD | INTEL);
        offers.free_no_contraction = self.driver != DriverId::MOLTENVK;
        // Metal's barriers order memory within a workgroup alone, and the translation drops `Coherent`.
        offers.coherent_workgroups = self.driver != DriverId::MOLTENVK;
        match self.vendor {
            NVIDIA => {
                offers.mma_layout = true;
                offers.half_conversions.insert(0, HalfConversion::Packing);
            }
            // Each kernel gets a width of its compiler's choice, whatever is reported, and at 32 few registers.
            INTEL => {
                offers.least_subgroup = offers.least_subgroup.min(self.smallest_subgroup.max(8));
                offers.preferred_subgroup = 16;
            }
            // A pair of halves takes as long as two floats.
            APPLE => offers.prefers_float16 = false,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use flowg_compile::Target;

    use super::*;

    fn target(vendor: u32, driver: DriverId, smallest_subgroup: u32, mixed_dot: bool) -> Target {
        let mut offers = Capabilities {
            required_subgroups: (driver != DriverId::MOLTENVK).then_some(smallest_subgroup..=32),
            least_subgroup: 32,
            matrices: vec![[16; 3]],
            ..Capabilities::of(&Target::portable())
        };
        Identity { vendor, driver, smallest_subgroup, mixed_dot }.adjust(&mut offers);
        offers.target()
    }

    #[test]
    fn matrices_are_taken_only_where_they_are_known_to_pay() {
        for (vendor, driver, smallest, mixed_dot, takes) in [
            (NVIDIA, DriverId::NVIDIA_PROPRIETARY, 32, true, true),
            (AMD, DriverId::MESA_RADV, 32, false, true),
            (AMD, DriverId::AMD_PROPRIETARY, 32, true, true),
            (AMD, DriverId::AMD_PROPRIETARY, 32, false, false),
            (INTEL, DriverId::INTEL_OPEN_SOURCE_MESA, 8, true, false),
            (INTEL, DriverId::INTEL_PROPRIETARY_WINDOWS, 16, true, true),
            (0x5143, DriverId::QUALCOMM_PROPRIETARY, 32, true, false),
        ] {
            assert_eq!(target(vendor, driver, smallest, mixed_dot).matrix.is_some(), takes, "{driver:?} {smallest}");
        }
    }

    #[test]
    fn moltenvk_has_the_subgroups_that_its_hardware_promises() {
        let [apple, intel] =
            [(APPLE, 4), (INTEL, 8)].map(|(vendor, least)| target(vendor, DriverId::MOLTENVK, least, false));
        assert_eq!((apple.subgroup, intel.subgroup, apple.free_no_contraction), (32, 8, false));
    }
}
