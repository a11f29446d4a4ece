//! Runs the first entry of a plan through OpenCL, as docs/plan.md describes.

use flowg_compile::{BUFFER_ALIGNMENT, Program};
use flowg_ir::{Bindings, Tensor, Type};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::memory::{Buffer, CL_MEM_COPY_HOST_PTR};
use opencl3::types::CL_BLOCKING;

use crate::Result;

pub fn run(program: &Program, source: &str, inputs: &[Tensor], sizes: &Bindings) -> Result<Vec<Tensor>> {
    let (plan, entry) = (program.plan(), &program.plan().entries[0]);
    if entry.steering.is_some() || !entry.effects.is_empty() {
        return Err("this host has no branches, loops or assertions".into());
    }
    for condition in &entry.conditions {
        if condition.value.eval(sizes)? < 0 {
            return Err(condition.fault.clone().into());
        }
    }
    let device = Device::new(*get_all_devices(CL_DEVICE_TYPE_ALL)?.first().ok_or("there is no OpenCL device")?);
    let context = Context::from_device(&device)?;
    // Its commands run in order, which stands for every barrier of the plan.
    let queue = CommandQueue::create_default(&context, 0)?;
    let built = opencl3::program::Program::create_and_build_from_source(&context, source, "")?;

    let mut buffers = Vec::new();
    for (index, buffer) in plan.buffers.iter().enumerate() {
        let bytes = buffer.bytes.eval(sizes)? as usize;
        let mut image = vec![0u8; bytes + BUFFER_ALIGNMENT as usize];
        program.contents(index).inspect(|weights| weights.fill(0, &mut image[..bytes]));
        for (_, input) in entry.inputs.iter().zip(inputs).filter(|(port, _)| port.buffer == index) {
            image[..input.bytes().len()].copy_from_slice(input.bytes());
        }
        // SAFETY: the image has that many bytes, and is copied during the call.
        buffers.push(unsafe { Buffer::<u8>::create(&context, CL_MEM_COPY_HOST_PTR, image.len(), image.as_mut_ptr().cast()) }?);
    }

    for step in &entry.steps {
        let (info, [x, y, z]) = (&plan.kernels[step.kernel], step.groups.each_ref().map(|count| count.eval(sizes)));
        let threads = [x? as usize * info.threads as usize, y? as usize, z? as usize];
        let scalars = step.scalars.iter().map(|it| Ok(it.eval(sizes)? as u32)).collect::<Result<Vec<_>>>()?;
        if threads.contains(&0) {
            continue;
        }
        let kernel = Kernel::create(&built, &info.name)?;
        let mut launch = ExecuteKernel::new(&kernel);
        // SAFETY: these are the arguments and counts that the compiler made the kernel for, and its conditions hold.
        unsafe {
            step.buffers.iter().for_each(|&buffer| _ = launch.set_arg(&buffers[buffer]));
            scalars.iter().for_each(|scalar| _ = launch.set_arg(scalar));
            launch.set_global_work_sizes(&threads).set_local_work_sizes(&[info.threads as usize, 1, 1]);
            launch.enqueue_nd_range(&queue)?;
        }
    }

    let mut outputs = Vec::new();
    for port in &entry.outputs {
        let shape = Type::new(port.dtype, &port.shape).eval(sizes)?;
        let mut bytes = vec![0u8; shape.iter().product::<usize>() * port.dtype.bytes()];
        // SAFETY: the buffer holds the tensor, and the call returns once it is read.
        unsafe { queue.enqueue_read_buffer(&buffers[port.buffer], CL_BLOCKING, 0, &mut bytes, &[]) }?;
        outputs.push(Tensor::from_bytes(port.dtype, shape, bytes)?);
    }
    Ok(outputs)
}
