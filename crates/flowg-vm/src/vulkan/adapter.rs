//! Physical devices: what there is, and what each can do.

use std::ffi::CStr;
use std::sync::Arc;

use ash::{amd, ext, khr, nv, vk};
use flowg_compile::{HalfConversion, Target};

use super::heaps::Heaps;
use super::instance::{Instance, lists};
use super::quirks::Identity;
use super::{Action, no_driver};
use crate::adapter::Kind;
use crate::capabilities::{Capabilities, SAFE_SUBMIT};
use crate::error::{Error, Result};

/// A Vulkan device that has not been opened.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(super) instance: Arc<Instance>,
    pub(super) physical: vk::PhysicalDevice,
    pub(super) properties: vk::PhysicalDeviceProperties,
    pub(super) heaps: Heaps,
    pub(super) extensions: Vec<vk::ExtensionProperties>,
    pub(super) capabilities: Capabilities,
    pub(super) features: Features,
    /// The queue family to use, and how many bits its timestamps have.
    pub(super) queue: Option<(u32, u32)>,
    pub(super) max_allocation: u64,
    keeps_nan: bool,
    pub(super) driver: String,
}

/// The features that the device has, of those that kernels may use.
#[derive(Clone, Default)]
pub(super) struct Features {
    pub(super) core: vk::PhysicalDeviceFeatures,
    pub(super) v11: vk::PhysicalDeviceVulkan11Features<'static>,
    pub(super) v12: vk::PhysicalDeviceVulkan12Features<'static>,
}

pub(crate) fn adapters() -> Result<Vec<Adapter>> {
    let instance = Instance::get()?;
    // SAFETY: the instance is alive.
    let physical = match unsafe { instance.raw.enumerate_physical_devices() } {
        // How the loader says that none of its drivers found a device.
        Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Vec::new(),
        other => other.to("list its devices")?,
    };
    if physical.is_empty() {
        return Err(no_driver("the loader finds no device"));
    }
    physical.into_iter().map(|physical| Adapter::query(&instance, physical)).collect()
}

pub(super) fn text(text: Result<&CStr, impl Sized>) -> String {
    text.map(|text| text.to_string_lossy().into_owned()).unwrap_or_default()
}

impl Adapter {
    fn query(instance: &Arc<Instance>, physical: vk::PhysicalDevice) -> Result<Self> {
        // SAFETY: queries of a device that this instance listed.
        let (properties, memory, families, extensions) = unsafe {
            (
                instance.raw.get_physical_device_properties(physical),
                instance.raw.get_physical_device_memory_properties(physical),
                instance.raw.get_physical_device_queue_family_properties(physical),
                instance.raw.enumerate_device_extension_properties(physical).to("list a device's extensions")?,
            )
        };
        let limits = &properties.limits;
        let queue = (0..)
            .zip(&families)
            .find(|(_, family)| family.queue_flags.contains(vk::QueueFlags::COMPUTE))
            .map(|(index, family)| (index, family.timestamp_valid_bits));
        let is_software = properties.device_type == vk::PhysicalDeviceType::CPU;
        let is_integrated = properties.device_type == vk::PhysicalDeviceType::INTEGRATED_GPU;
        let heaps = Heaps { properties: memory, are_shared: is_integrated || is_software };
        let capabilities = Capabilities {
            shared_bytes: limits.max_compute_shared_memory_size,
            max_threads: limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]),
            unified_memory: heaps.are_mappable(),
            prefers_unified_memory: is_integrated,
            longest_submit: (!is_software).then_some(SAFE_SUBMIT),
            wants_check: true,
            ..Capabilities::of(&Target::minimal())
        };
        let mut adapter = Self {
            instance: instance.clone(),
            physical,
            properties,
            heaps,
            extensions,
            capabilities,
            features: Features::default(),
            queue,
            max_allocation: 0,
            keeps_nan: false,
            driver: String::new(),
        };
        if properties.api_version >= vk::API_VERSION_1_2 {
            adapter.query_capabilities()?;
        }
        Ok(adapter)
    }

    pub(super) fn has(&self, extension: &CStr) -> bool {
        lists(&self.extensions, extension)
    }

    /// The properties `T`, or zeros unless `known`, which says that the device knows the structure.
    fn properties<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(&self, known: bool) -> T {
        let mut properties = T::default();
        if known {
            let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut properties);
            // SAFETY: the device is alive and knows the one structure in the chain.
            unsafe { self.instance.raw.get_physical_device_properties2(self.physical, &mut chain) };
        }
        properties
    }

    /// As [`Self::properties`], for features.
    fn features<T: vk::ExtendsPhysicalDeviceFeatures2 + Default>(&self, known: bool) -> T {
        let mut features = T::default();
        if known {
            let mut chain = vk::PhysicalDeviceFeatures2::default().push_next(&mut features);
            // SAFETY: the device is alive and knows the one structure in the chain.
            unsafe { self.instance.raw.get_physical_device_features2(self.physical, &mut chain) };
        }
        features
    }

    fn query_capabilities(&mut self) -> Result<()> {
        // SAFETY: the device is alive.
        let core = unsafe { self.instance.raw.get_physical_device_features(self.physical) };
        self.features = Features { core, v11: self.features(true), v12: self.features(true) };
        let v13 = self.properties.api_version >= vk::API_VERSION_1_3;
        let v11: vk::PhysicalDeviceVulkan11Properties = self.properties(true);
        let v12: vk::PhysicalDeviceVulkan12Properties = self.properties(true);
        self.driver = format!("{} {}", text(v12.driver_name_as_c_str()), text(v12.driver_info_as_c_str()));
        self.keeps_nan = v12.shader_signed_zero_inf_nan_preserve_float32 != 0;
        self.capabilities.float64 = core.shader_float64 & v12.shader_signed_zero_inf_nan_preserve_float64 != 0;
        let atomics = self.features.v12.shader_buffer_int64_atomics & self.features.v12.shader_shared_int64_atomics;
        self.capabilities.atomics64 = core.shader_int64 & atomics != 0;
        self.max_allocation = v11.max_memory_allocation_size;
        if v13 {
            let buffers: vk::PhysicalDeviceMaintenance4Properties = self.properties(true);
            self.max_allocation = self.max_allocation.min(buffers.max_buffer_size);
        }

        let known = v13 || self.has(ext::subgroup_size_control::NAME);
        let control: vk::PhysicalDeviceSubgroupSizeControlFeatures = self.features(known);
        let sizes: vk::PhysicalDeviceSubgroupSizeControlProperties = self.properties(known);
        let shuffles = vk::SubgroupFeatureFlags::BASIC | vk::SubgroupFeatureFlags::SHUFFLE;
        if v11.subgroup_supported_stages.contains(vk::ShaderStageFlags::COMPUTE)
            && v11.subgroup_supported_operations.contains(shuffles)
        {
            // Before SPIR-V 1.6, that is the size in every pipeline that does not ask otherwise.
            self.capabilities.least_subgroup = v11.subgroup_size.max(1);
            if control.subgroup_size_control & control.compute_full_subgroups != 0
                && sizes.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
                && sizes.min_subgroup_size <= sizes.max_subgroup_size
            {
                self.capabilities.required_subgroups = Some(sizes.min_subgroup_size..=sizes.max_subgroup_size);
                self.capabilities.subgroups_per_workgroup = sizes.max_compute_workgroup_subgroups;
            }
        }

        self.capabilities.float16 = self.features.v12.shader_float16 != 0;
        let rounds = self.features.v12.shader_float16
            & v12.shader_rounding_mode_rte_float16
            & v12.shader_signed_zero_inf_nan_preserve_float16;
        let ways = [
            (HalfConversion::Preserving, rounds & v12.shader_denorm_preserve_float16),
            (HalfConversion::Rounding, rounds),
        ];
        self.capabilities.half_conversions = ways.into_iter().filter(|way| way.1 != 0).map(|way| way.0).collect();
        // Where f16 is only emulated, as on AMD's cards before Vega, drivers offer no control of it.
        self.capabilities.prefers_float16 = rounds != 0 && self.kind() != Kind::Software;

        let clock: vk::PhysicalDeviceShaderClockFeaturesKHR = self.features(self.has(khr::shader_clock::NAME));
        self.capabilities.clock = clock.shader_device_clock != 0;

        let known = v13 || self.has(khr::shader_integer_dot_product::NAME);
        let dot: vk::PhysicalDeviceShaderIntegerDotProductFeatures = self.features(known);
        let speed: vk::PhysicalDeviceShaderIntegerDotProductProperties = self.properties(known);
        self.capabilities.integer_dot = dot.shader_integer_dot_product != 0;
        self.capabilities.prefers_integer_dot =
            speed.integer_dot_product4x8_bit_packed_signed_accelerated != 0 || self.kind() == Kind::Software;

        let nvidia: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV =
            self.properties(self.has(nv::shader_sm_builtins::NAME));
        let amd: vk::PhysicalDeviceShaderCorePropertiesAMD =
            self.properties(self.has(amd::shader_core_properties::NAME));
        let amd = amd.shader_engine_count * amd.shader_arrays_per_engine_count * amd.compute_units_per_shader_array;
        if let Some(units) = [nvidia.shader_sm_count, amd].into_iter().find(|&units| units > 0) {
            self.capabilities.compute_units = units;
        } else if self.kind() == Kind::Integrated {
            self.capabilities.compute_units = 8;
        }

        self.capabilities.matrices = self.query_matrices()?;
        let identity = Identity {
            vendor: self.properties.vendor_id,
            driver: v12.driver_id,
            smallest_subgroup: sizes.min_subgroup_size,
            mixed_dot: speed.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated != 0,
        };
        identity.adjust(&mut self.capabilities);
        Ok(())
    }

    fn query_matrices(&self) -> Result<Vec<[u32; 3]>> {
        let known = self.has(khr::cooperative_matrix::NAME);
        let feature: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR = self.features(known);
        let stages = self
            .properties::<vk::PhysicalDeviceCooperativeMatrixPropertiesKHR>(known)
            .cooperative_matrix_supported_stages;
        let Features { v11, v12, .. } = &self.features;
        let needed = [
            feature.cooperative_matrix,
            v11.storage_buffer16_bit_access,
            v12.shader_float16,
            v12.vulkan_memory_model,
            v12.vulkan_memory_model_device_scope,
        ];
        if needed.contains(&vk::FALSE) || !stages.contains(vk::ShaderStageFlags::COMPUTE) {
            return Ok(Vec::new());
        }
        let extension = khr::cooperative_matrix::Instance::new(&self.instance.entry, &self.instance.raw);
        // SAFETY: the device has the extension.
        let shapes = unsafe { extension.get_physical_device_cooperative_matrix_properties(self.physical) };
        let (half, float) = (vk::ComponentTypeKHR::FLOAT16, vk::ComponentTypeKHR::FLOAT32);
        Ok(shapes
            .to("list cooperative matrices")?
            .iter()
            .filter(|shape| [shape.a_type, shape.b_type, shape.c_type, shape.result_type] == [half, half, float, float])
            .filter(|shape| shape.scope == vk::ScopeKHR::SUBGROUP && shape.saturating_accumulation == 0)
            .map(|shape| [shape.m_size, shape.n_size, shape.k_size])
            .collect())
    }

    pub(super) fn name(&self) -> String {
        text(self.properties.device_name_as_c_str())
    }

    pub(super) fn kind(&self) -> Kind {
        match self.properties.device_type {
            vk::PhysicalDeviceType::DISCRETE_GPU => Kind::Discrete,
            vk::PhysicalDeviceType::CPU => Kind::Software,
            _ => Kind::Integrated,
        }
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        self.heaps.for_models().map(|heap| self.heaps.size(heap)).sum()
    }

    /// Its place on the PCI bus, as `0000:03:00.0`, if the driver tells.
    pub(super) fn pci_address(&self) -> Option<String> {
        let known = self.has(ext::pci_bus_info::NAME);
        let at: vk::PhysicalDevicePCIBusInfoPropertiesEXT = self.properties(known);
        known.then(|| format!("{:04x}:{:02x}:{:02x}.{:x}", at.pci_domain, at.pci_bus, at.pci_device, at.pci_function))
    }

    /// Fails, with the reason, if the VM cannot use it.
    pub(super) fn usable(&self) -> Result<()> {
        let version = self.properties.api_version;
        if version < vk::API_VERSION_1_2 {
            let (major, minor) = (vk::api_version_major(version), vk::api_version_minor(version));
            Err(self.unsupported(format!("it has Vulkan {major}.{minor}, and 1.2 is needed")))
        } else if !self.keeps_nan {
            Err(self.unsupported("its f32 arithmetic may lose NaN and infinity".into()))
        } else if self.features.v12.buffer_device_address == 0 {
            Err(self.unsupported("it has no buffer device addresses".into()))
        } else if self.queue.is_none() {
            Err(self.unsupported("it has no compute queue".into()))
        } else {
            Ok(())
        }
    }

    pub(super) fn unsupported(&self, cause: String) -> Error {
        Error::Unsupported { device: self.name(), cause }
    }

    /// How many more bytes this process may take from `heap`, if the driver tells.
    pub(super) fn free_bytes(&self, heap: usize) -> Option<u64> {
        self.has(ext::memory_budget::NAME).then(|| {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut chain = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the device is alive and has the extension.
            unsafe { self.instance.raw.get_physical_device_memory_properties2(self.physical, &mut chain) };
            budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap])
        })
    }
}
