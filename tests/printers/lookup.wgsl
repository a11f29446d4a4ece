@group(0) @binding(0) var<storage, read> b0: array<u32>;
@group(0) @binding(1) var<storage, read> b1: array<u32>;
@group(0) @binding(2) var<storage, read_write> b2: array<u32>;

@compute @workgroup_size(128)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3<u32>) {
  let v3 = thread;
  let v4 = 3u;
  let v5 = v3 < v4;
  if v5 {
    let v6 = b1[v3];
    let v7 = bitcast<i32>(v6);
    let v8 = i32(0);
    let v9 = max(v7, v8);
    let v10 = bitcast<u32>(v9);
    let v13 = 9u;
    let v14 = min(v10, v13);
    let v15 = b0[v14];
    let v16 = bitcast<i32>(v15);
    let v17 = v16 ^ v7;
    let v24 = bitcast<u32>(v17);
    b2[v3] = v24;
  }
}
