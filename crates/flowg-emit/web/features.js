// WebGPU's optional features.

const THREADS = 256;

/** WGSL does not say which threads form a subgroup. The kernels need each four neighbours to lie in one, in order. */
const NEIGHBOURS = `enable subgroups;
@group(0) @binding(0) var<storage, read_write> agree: array<u32>;
@compute @workgroup_size(${THREADS})
fn main(@builtin(local_invocation_index) thread: u32) {
  let others = vec2(subgroupShuffleXor(thread, 1u), subgroupShuffleXor(thread, 2u));
  agree[thread] = u32(all(others == (vec2(thread) ^ vec2(1u, 2u))));
}`;

/**
 * @param {GPUDevice} gpu
 * @returns {Promise<boolean>}
 */
async function hasNeighbours(gpu) {
  const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
  const [agree, mapped] = [STORAGE | COPY_SRC, COPY_DST | MAP_READ].map((usage) => gpu.createBuffer({ size: 4 * THREADS, usage }));
  const pipeline = await gpu.createComputePipelineAsync({ layout: "auto", compute: { module: gpu.createShaderModule({ code: NEIGHBOURS }) } });
  const encoder = gpu.createCommandEncoder();
  const pass = encoder.beginComputePass();
  pass.setPipeline(pipeline);
  pass.setBindGroup(0, gpu.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries: [{ binding: 0, resource: { buffer: agree } }] }));
  pass.dispatchWorkgroups(1);
  pass.end();
  encoder.copyBufferToBuffer(agree, 0, mapped, 0, mapped.size);
  gpu.queue.submit([encoder.finish()]);
  await mapped.mapAsync(GPUMapMode.READ);
  const holds = new Uint32Array(mapped.getMappedRange()).every((word) => word === 1);
  [agree, mapped].forEach((buffer) => buffer.destroy());
  return holds;
}

/**
 * Opens an adapter, and tells whether it has all of `wanted`, which are features of a device or of the language.
 * @param {GPUAdapter} adapter
 * @param {string[]} wanted
 * @returns {Promise<{ gpu: GPUDevice, hasAll: boolean }>}
 */
export async function request(adapter, wanted) {
  // Weights fit the default limits. Working memory may need more, so it gets all that there is.
  const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
  const requiredFeatures = /** @type {GPUFeatureName[]} */ (wanted.filter((name) => adapter.features.has(name)));
  const gpu = await adapter.requestDevice({ requiredFeatures, requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
  const isListed = wanted.every((name) => gpu.features.has(name) || navigator.gpu.wgslLanguageFeatures?.has(name));
  return { gpu, hasAll: isListed && (!wanted.includes("subgroups") || (await hasNeighbours(gpu).catch(() => false))) };
}
