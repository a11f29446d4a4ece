# Sourced by the scripts beside it, from the repository's root. Each function installs a tool, once, under
# target/tools where it can, and puts it in the environment.
tools=$PWD/target/tools
mkdir -p "$tools"

fail() {
  echo "$0: $*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

have cargo || fail "needs Rust 1.95 or later, and cargo is not on PATH"

debian_packages() {
  have apt-get || fail "needs micromamba or apt-get to install: $*"
  dpkg -s "$@" >/dev/null 2>&1 && return
  local as_root=
  [ "$(id -u)" = 0 ] || as_root=sudo
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# conda_packages FOLDER PACKAGE...
conda_packages() {
  local prefix=$1
  shift
  [ -e "$prefix/.complete" ] && return
  rm -rf "$prefix"
  micromamba create -q -y -p "$prefix" -c conda-forge "$@"
  touch "$prefix/.complete"
}

# python_packages FILE: installs what a file of requirements lists, unless it is as it was the last time.
python_packages() {
  local installed=$tools/python/${1//\//-}
  cmp -s "$1" "$installed" && return
  python3 -c 'import ensurepip' 2>/dev/null || debian_packages python3-venv
  [ -e "$tools/python/bin/pip" ] || python3 -m venv "$tools/python"
  "$tools/python/bin/pip" install -q --disable-pip-version-check --no-compile -r "$1"
  cp "$1" "$installed"
}

use_python() {
  have python3 || debian_packages python3
  python_packages scripts/requirements.txt
  export PATH=$tools/python/bin:$PATH
}

# The runtimes that the emitters' outputs are tested in.
use_consumers() {
  use_python
  python_packages tests/emitters/requirements.txt
  have "${CHROMIUM:-chromium}" || debian_packages chromium
  have node || debian_packages nodejs
}

# Sets `triton_python` to a Python with Triton and PyTorch. PyPI's PyTorch brings CUDA, so conda-forge's is preferred.
use_triton() {
  local prefix=$tools/triton torch=
  triton_python=$prefix/bin/python
  [ -e "$prefix/.ready" ] && return
  if have micromamba; then
    conda_packages "$prefix" python=3.11 pip pytorch-cpu=2.10 'torchvision=*=cpu*' 'libblas=*=*openblas'
  else
    python3 -m venv "$prefix"
    torch='torch torchvision'
  fi
  "$triton_python" -m pip install -q --no-compile --root-user-action ignore -c scripts/requirements.txt gguf onnx pytest triton $torch
  touch "$prefix/.ready"
}

use_transformers() {
  use_triton
  "$triton_python" -m pip install -q --no-compile --root-user-action ignore transformers==5.27.1
}

# Checks the JSDoc types of the modules that go into a folder for the web, and of the server's chat page.
check_web_types() {
  local prefix=$tools/typescript
  have npm || debian_packages npm
  [ -e "$prefix/node_modules/.bin/tsc" ] || npm install --silent --prefix "$prefix" typescript@5.9.3 @webgpu/types@0.1.74
  "$prefix/node_modules/.bin/tsc" --noEmit --strict --allowJs --checkJs --target es2023 --module nodenext \
    --typeRoots "$prefix/node_modules" --types @webgpu/types crates/flowg-emit/web/*.{js,ts}
  "$prefix/node_modules/.bin/tsc" --noEmit --strict --allowJs --checkJs --target es2023 --module es2022 \
    --moduleDetection force crates/flowg-serve/page/chat.js
}

# Makes lavapipe, Mesa's Vulkan driver for CPUs, the only device; adds the validation layer and spirv-val.
use_lavapipe() {
  local drivers=/usr/share/vulkan/icd.d prefix=$tools/vulkan chosen=$tools/vulkan/chosen
  if have micromamba; then
    conda_packages "$prefix" mesa-lavapipe spirv-tools vulkan-validation-layers libvulkan-loader
    # Only these files go on the search paths, so that the prefix's other libraries shadow none of the system's.
    mkdir -p "$chosen"
    ln -sf "$prefix/bin/spirv-val" "$prefix/lib/libvulkan.so.1" "$chosen/"
    sed "s|\"libVkLayer_|\"$prefix/lib/libVkLayer_|" \
      "$prefix/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json" >"$chosen/validation.json"
    export PATH=$chosen:$PATH LD_LIBRARY_PATH=$chosen${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} VK_LAYER_PATH=$chosen
    drivers=$prefix/share/vulkan/icd.d
  else
    debian_packages libvulkan1 mesa-vulkan-drivers vulkan-validationlayers spirv-tools
  fi
  VK_ICD_FILENAMES=$(find "$drivers" -name 'lvp_icd*.json' | paste -sd:)
  [ -n "$VK_ICD_FILENAMES" ] || fail "found no lavapipe in $drivers"
  export VK_ICD_FILENAMES
}

# unpacked_packages FOLDER SUITE PACKAGE...: unpacks packages of a later Debian than the system's, which stays as it is.
unpacked_packages() {
  local prefix=$1 suite=$2 package
  shift 2
  [ -e "$prefix/.complete" ] && return
  mkdir -p "$prefix/lists/partial"
  echo "deb http://deb.debian.org/debian $suite main" >"$prefix/sources.list"
  local apt=(apt-get -qq -o Dir::Etc::SourceList="$prefix/sources.list" -o Dir::Etc::SourceParts=- -o Dir::Cache="$prefix"
    -o Dir::State::Lists="$prefix/lists" -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  (cd "$prefix" && "${apt[@]}" download -t "$suite" "$@")
  for package in "$prefix"/*.deb; do dpkg -x "$package" "$prefix"; done
  touch "$prefix/.complete"
}

# Sets `radv` to a folder with Mesa's driver for AMD's GPUs, which compiles for any of them with no card. Debian 12's own
# does not know RDNA 4.
use_radv() {
  radv=$tools/radv
  debian_packages libvulkan1 libllvm15 libelf1 libwayland-client0 libx11-xcb1 libxshmfence1 \
    libxcb-{dri3-0,present0,randr0,shm0,sync1,xfixes0}
  unpacked_packages "$radv" bookworm-backports mesa-vulkan-drivers libdrm2 libdrm-amdgpu1
}

# Sets `spirv_cross` to that translator. Debian 12's own has no atomics through buffer device addresses.
use_spirv_cross() {
  local prefix=$tools/spirv-cross
  local libraries=$prefix/usr/lib/x86_64-linux-gnu
  spirv_cross=$prefix/spirv-cross
  unpacked_packages "$prefix" trixie spirv-cross libc6 libstdc++6 libgcc-s1
  printf '#!/bin/sh\nexec "%s" --library-path "%s" "%s" "$@"\n' \
    "$libraries/ld-linux-x86-64.so.2" "$libraries" "$prefix/usr/bin/spirv-cross" >"$spirv_cross"
  chmod +x "$spirv_cross"
}

# Makes PoCL, an OpenCL driver for CPUs, the only device of that API.
use_pocl() {
  local prefix=$tools/opencl
  if have micromamba; then
    conda_packages "$prefix" pocl-cpu ocl-icd
    export OPENCL_DYLIB_PATH=$prefix/lib/libOpenCL.so.1 OCL_ICD_VENDORS=$prefix/etc/OpenCL/vendors
  else
    debian_packages pocl-opencl-icd ocl-icd-opencl-dev
  fi
}

# Turns lavapipe's optimizer off, for suites of many small kernels that take longer to compile than to run.
compile_quickly() { export GALLIVM_PERF=nopt; }

# Builds everything that the tests run, and sets `flowg` to the program.
build_flowg() {
  cargo build --workspace --all-targets --locked
  flowg=${CARGO_TARGET_DIR:-target}/debug/flowg
}

# Lets Python import the package from this checkout, with the native module that `build_flowg` has built.
use_package() {
  local build=${CARGO_TARGET_DIR:-$PWD/target}/debug
  local site=$build/site
  mkdir -p "$site/flowg" "$site/flowg-0.dist-info"
  ln -sf "$PWD"/crates/flowg-python/python/flowg/* "$site/flowg/"
  ln -sf "$build/libflowg_native.so" "$site/flowg/_native.abi3.so"
  printf 'Name: flowg\nVersion: 0\n' >"$site/flowg-0.dist-info/METADATA"
  sed -n '/^\[project.entry-points/,/^$/{s/project.entry-points.//;s/"//g;p}' pyproject.toml >"$site/flowg-0.dist-info/entry_points.txt"
  export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
}

# Sets `everything` to a FLOWG_TARGET with lavapipe's cooperative matrices. They are off unless asked for, and older
# versions have none.
find_matrices() {
  everything=matrix=1
  [[ $(FLOWG_TARGET=$everything "$flowg" devices) == *matrices* ]] && return
  echo "This lavapipe has no cooperative matrices: their kernels are not tested."
  everything=
}

# build_example NAME: builds a crate of examples/ into `examples`, with the workspace's versions of its dependencies.
build_example() {
  examples=$tools/examples/debug
  cp Cargo.lock "examples/$1/"
  CARGO_PROFILE_DEV_DEBUG=false cargo build -q --manifest-path "examples/$1/Cargo.toml" --target-dir "$tools/examples"
}

# judge_onnx SUITE DEVICE [FLAG]...: fails on a wrong result or a crash, and on a refusal unless --at-least allows it.
judge_onnx() {
  echo "== ONNX cases of $(basename "$1") on ${*:2}" | cut -c -120
  python3 ../shared/tools/judge_onnx.py "$1" --flowg "$flowg" --device "${@:2}"
}

# smollm2 TYPE: sets `model` to SmolLM2-135M-Instruct in that encoding.
smollm2() {
  model=$tools/smollm2-$1.gguf
  [ -e "$model" ] && return
  use_python
  python3 scripts/convert_llama.py HuggingFaceTB/SmolLM2-135M-Instruct "$model" --type "$1"
}
