//! Which of a device's memory types and heaps serve which purpose.

use ash::vk;
use ash::vk::MemoryPropertyFlags as Flags;

use crate::hal::Memory;

const MAPPED: Flags = Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());

#[derive(Clone)]
pub(super) struct Heaps {
    pub(super) properties: vk::PhysicalDeviceMemoryProperties,
    /// Whether all of them are the host's memory. The local one may then be a small part that the firmware set aside.
    pub(super) are_shared: bool,
}

impl Heaps {
    fn flags(&self, ty: usize) -> Flags {
        self.properties.memory_types[ty].property_flags
    }

    pub(super) fn heap_of(&self, ty: usize) -> usize {
        self.properties.memory_types[ty].heap_index as usize
    }

    pub(super) fn size(&self, heap: usize) -> u64 {
        self.properties.memory_heaps[heap].size
    }

    /// The types in the mask `allowed` that may hold `memory`, the best first, and one for each heap.
    pub(super) fn types(&self, memory: Memory, allowed: u32) -> Vec<usize> {
        let wishes = match memory {
            Memory::Device => [Flags::DEVICE_LOCAL, Flags::empty()],
            Memory::Host => [MAPPED | Flags::HOST_CACHED, MAPPED],
            Memory::Upload => [MAPPED | Flags::DEVICE_LOCAL, MAPPED],
        };
        let plain = MAPPED | Flags::DEVICE_LOCAL | Flags::HOST_CACHED;
        let mut types = Vec::new();
        for wish in wishes {
            // Drivers list faster types first.
            for ty in (0..self.properties.memory_type_count as usize).filter(|ty| allowed >> ty & 1 == 1) {
                let is_new = types.iter().all(|&better| self.heap_of(better) != self.heap_of(ty));
                types.extend((is_new && self.flags(ty).contains(wish) && plain.contains(self.flags(ty))).then_some(ty));
            }
        }
        // Across a bus a model would crawl. It is better placed partly on the CPU.
        if memory == Memory::Device && !self.are_shared {
            types.truncate(1);
        }
        types
    }

    /// The heaps that a model may fill.
    pub(super) fn for_models(&self) -> impl Iterator<Item = usize> {
        self.types(Memory::Device, u32::MAX).into_iter().map(|ty| self.heap_of(ty))
    }

    /// Whether the host can map nearly all of those.
    pub(super) fn are_mappable(&self) -> bool {
        let mapped = self.types(Memory::Upload, u32::MAX).into_iter().map(|ty| self.size(self.heap_of(ty)));
        self.are_shared
            && mapped.sum::<u64>() as f64 >= 0.9 * self.for_models().map(|heap| self.size(heap)).sum::<u64>() as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As AMD's drivers have them: the local heap, the host's, and a window of 256 MiB into the local one.
    fn amd(local_mib: u64, are_shared: bool) -> Heaps {
        let heaps = [local_mib, 16 << 10, 256].map(|mib| vk::MemoryHeap { size: mib << 20, ..Default::default() });
        let types = [
            (Flags::DEVICE_LOCAL | Flags::DEVICE_COHERENT_AMD, 0),
            (Flags::DEVICE_LOCAL, 0),
            (MAPPED, 1),
            (MAPPED | Flags::DEVICE_LOCAL, 2),
            (MAPPED | Flags::HOST_CACHED, 1),
        ];
        let types = types.map(|(property_flags, heap_index)| vk::MemoryType { property_flags, heap_index });
        let properties = vk::PhysicalDeviceMemoryProperties::default().memory_heaps(&heaps).memory_types(&types);
        Heaps { properties, are_shared }
    }

    #[test]
    fn a_card_keeps_a_model_in_its_own_memory() {
        let card = amd(8 << 10, false);
        assert_eq!(Vec::from_iter(card.for_models()), [0]);
        assert_eq!([Memory::Upload, Memory::Host].map(|memory| card.types(memory, u32::MAX)), [vec![3, 2], vec![4, 3]]);
        assert_eq!(card.types(Memory::Device, 0b10100), [2]);
    }

    #[test]
    fn an_integrated_gpu_has_every_heap() {
        let apu = amd(256, true);
        assert_eq!(apu.types(Memory::Device, u32::MAX), [1, 3, 2]);
        assert_eq!(apu.for_models().map(|heap| apu.size(heap) >> 20).sum::<u64>(), 16_896);
        assert_eq!([apu, amd(96 << 10, true), amd(256, false)].map(|heaps| heaps.are_mappable()), [true, false, false]);
    }
}
