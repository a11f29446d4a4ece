//! What a driver's compiler says of kernels: their registers, spills and instructions.

use ash::{khr, vk};
use flowg_compile::Executable;
use rayon::prelude::*;

use super::Action;
use super::adapter::{Adapter, text};
use super::device::Device;
use super::pipeline::Pipeline;
use crate::error::Result;

fn number(statistic: &vk::PipelineExecutableStatisticKHR<'_>) -> f64 {
    use vk::PipelineExecutableStatisticFormatKHR as Format;
    // SAFETY: the format says which field of the union is set.
    unsafe {
        match statistic.format {
            Format::BOOL32 => statistic.value.b32.into(),
            Format::INT64 => statistic.value.i64 as f64,
            Format::UINT64 => statistic.value.u64 as f64,
            _ => statistic.value.f64,
        }
    }
}

pub(super) fn statistics(adapter: &Adapter, executable: &Executable) -> Result<Vec<Vec<(String, f64)>>> {
    if !adapter.has(khr::pipeline_executable_properties::NAME) {
        return Err(adapter.unsupported("its driver reports nothing of the kernels that it compiles".into()));
    }
    let device = Device::open(adapter, true)?;
    let extension = khr::pipeline_executable_properties::Device::new(&adapter.instance.raw, &device);
    let of_kernel = |(index, kernel)| {
        let flags = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR;
        let pipeline = Pipeline::new(&device, kernel, &executable.code(index), flags)?;
        let first = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline.raw);
        // SAFETY: the feature is enabled, and the pipeline was made with the flag. It has a stage, and so an executable.
        let found = unsafe { extension.get_pipeline_executable_statistics(&first) }.to("report on a kernel")?;
        Ok(found.iter().map(|statistic| (text(statistic.name_as_c_str()), number(statistic))).collect())
    };
    executable.plan().kernels.par_iter().enumerate().map(of_kernel).collect()
}
