//! NVIDIA's cards: what there is, and what each can do.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use cudarc::driver::sys::{self as cu, CUdevice_attribute as Attribute};
use flowg_compile::{Executable, Language, Target};

use super::{Action, Device};
use crate::adapter::{Description, Kind};
use crate::capabilities::Capabilities;
use crate::error::{Error, Result};
use crate::hal::{self, Driver};

/// The first version that keeps dependent launches in a graph.
const OLDEST_DRIVER: c_int = 12_030;
/// Turing's compute capability.
const OLDEST_CARD: u32 = 75;

/// The devices that are open, which all their machines share, by ordinal.
static OPENED: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub(crate) struct Adapter {
    pub(super) raw: cu::CUdevice,
    pub(super) ordinal: usize,
    pub(super) name: String,
    /// Ten times the major number, plus the minor.
    pub(super) compute_capability: u32,
    pub(super) driver_version: c_int,
    description: Description,
    capabilities: Capabilities,
}

fn no_driver(cause: impl std::fmt::Display) -> Error {
    Error::NoDriver(format!("no CUDA driver: {cause}"))
}

fn spelled(version: c_int) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

pub(crate) fn adapters() -> Result<Vec<Adapter>> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: the system's driver is trusted. Only functions that every version has are called before the check of it.
    unsafe {
        if !cu::is_culib_present() {
            return Err(no_driver("its library is not installed"));
        }
        cu::cuDriverGetVersion(&mut version).to("tell its version")?;
        if version < OLDEST_DRIVER {
            let (has, needs) = (spelled(version), spelled(OLDEST_DRIVER));
            return Err(no_driver(format!("the one installed is for CUDA {has}, and {needs} is needed; update it")));
        }
        cu::cuInit(0)
            .to("start")
            .and_then(|()| cu::cuDeviceGetCount(&mut count).to("list its devices"))
            .map_err(no_driver)?;
    }
    if count == 0 {
        return Err(no_driver("it finds no device"));
    }
    (0..count).map(|ordinal| Adapter::query(ordinal, version)).collect()
}

type TextQuery = unsafe fn(*mut c_char, c_int, cu::CUdevice) -> cu::CUresult;

impl Adapter {
    fn query(ordinal: c_int, driver_version: c_int) -> Result<Self> {
        const ACTION: &str = "describe a device";
        let (mut raw, mut memory) = (0, 0);
        // SAFETY: queries of a device that the driver listed.
        unsafe {
            cu::cuDeviceGet(&mut raw, ordinal).to(ACTION)?;
            cu::cuDeviceTotalMem_v2(&mut memory, raw).to(ACTION)?;
        }
        let text = |query: TextQuery| {
            let mut room = [0u8; 256];
            // SAFETY: as above; the last byte stays zero.
            unsafe { query(room.as_mut_ptr().cast(), room.len() as c_int - 1, raw) }.to(ACTION)?;
            Ok::<_, Error>(CStr::from_bytes_until_nul(&room).unwrap_or_default().to_string_lossy().into_owned())
        };
        let number = |attribute| {
            let mut value = 0;
            // SAFETY: as above.
            unsafe { cu::cuDeviceGetAttribute(&mut value, attribute, raw) }.to(ACTION).map(|()| value as u32)
        };
        let compute_capability = 10 * number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let mut target = Target::cuda(compute_capability);
        target.compute_units = number(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        target.shared_bytes = number(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let description = Description {
            name: text(cu::cuDeviceGetName)?,
            driver: format!("CUDA {}, sm_{compute_capability}", spelled(driver_version)),
            kind: if number(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 0 {
                Kind::Discrete
            } else {
                Kind::Integrated
            },
            language: Language::Ptx,
            memory_bytes: Some(memory as u64),
            pci_address: text(cu::cuDeviceGetPCIBusId).ok().map(|address| address.to_lowercase()),
        };
        let mut capabilities = Capabilities::of(&target);
        // Later cards also have Turing's shallower tiles.
        capabilities.matrices.push([16, 16, 8]);
        Ok(Self {
            raw,
            ordinal: ordinal as usize,
            name: description.name.clone(),
            compute_capability,
            driver_version,
            description,
            capabilities,
        })
    }

    fn usable(&self) -> Result<()> {
        let cause =
            format!("it is sm_{}, and sm_{OLDEST_CARD} is needed; use `--device vulkan`", self.compute_capability);
        if self.compute_capability >= OLDEST_CARD {
            Ok(())
        } else {
            Err(Error::Unsupported { device: self.name.clone(), cause })
        }
    }

    /// The device, which is opened unless it is open.
    pub(super) fn device(&self) -> Result<Arc<Device>> {
        if let Some(device) = opened(self.ordinal) {
            return Ok(device);
        }
        let (device, mut opened) =
            (Arc::new(Device::open(self)?), OPENED.lock().unwrap_or_else(PoisonError::into_inner));
        opened.retain(|device| device.strong_count() > 0);
        opened.push(Arc::downgrade(&device));
        Ok(device)
    }
}

pub(super) fn opened(ordinal: usize) -> Option<Arc<Device>> {
    let opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    opened.iter().filter_map(Weak::upgrade).find(|device| device.adapter.ordinal == ordinal)
}

impl hal::Adapter for Adapter {
    fn description(&self) -> Description {
        self.description.clone()
    }

    /// Only an open device tells, and opening one takes a good part of a second.
    fn available_bytes(&self) -> Option<u64> {
        opened(self.ordinal).map(|device| device.free_bytes())
    }

    fn target(&self) -> Result<Option<Target>> {
        self.usable()?;
        let mut target = self.capabilities.allowed()?.target();
        target.custom_kernels = false;
        Ok(Some(target))
    }

    fn accepts(&self, target: &Target) -> bool {
        self.capabilities.accept(self.name.clone(), target).is_ok()
    }

    fn open(&self, executable: &Executable) -> Result<Arc<dyn Driver>> {
        self.usable()?;
        self.capabilities.accept(self.name.clone(), executable.target())?;
        Ok(self.device()?)
    }
}
