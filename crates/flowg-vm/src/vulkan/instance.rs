//! Loading Vulkan at run time, with the validation layer on request.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use ash::{ext, khr, vk};

use super::device::Device;
use super::{Action, no_driver};
use crate::error::{Error, Result};

const VALIDATE: &str = "FLOWG_VALIDATE";
const LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";
/// One fault tends to repeat for every dispatch.
const MESSAGES_KEPT: usize = 8;

type Messages = Mutex<Vec<String>>;

pub(super) struct Instance {
    pub(super) entry: ash::Entry,
    pub(super) raw: ash::Instance,
    messenger: Option<(ext::debug_utils::Instance, vk::DebugUtilsMessengerEXT)>,
    messages: Arc<Messages>,
    /// The devices that are open, which all their machines share.
    pub(super) devices: Mutex<HashMap<vk::PhysicalDevice, Weak<Device>>>,
}

/// Whether `name` is among `extensions`.
pub(super) fn lists(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

/// Where macOS has the loader, or else MoltenVK alone. It searches none of these folders by itself.
fn installed_libraries() -> Vec<PathBuf> {
    let sdk = std::env::var_os("VULKAN_SDK").map(|sdk| PathBuf::from(sdk).join("lib"));
    let folders: Vec<_> =
        sdk.into_iter().chain(["/opt/homebrew/lib", "/usr/local/lib", "/opt/local/lib"].map(PathBuf::from)).collect();
    let names = ["libvulkan.1.dylib", "libMoltenVK.dylib"].into_iter().filter(|_| cfg!(target_os = "macos"));
    names.flat_map(|name| folders.iter().map(move |folder| folder.join(name))).collect()
}

fn load() -> Result<ash::Entry, ash::LoadingError> {
    // SAFETY: the system's Vulkan libraries are trusted, and the entry outlives all that is made from it.
    unsafe {
        let installed = || installed_libraries().into_iter().find_map(|path| ash::Entry::load_from(path).ok());
        ash::Entry::load().or_else(|cause| installed().ok_or(cause))
    }
}

impl Instance {
    /// The process's one instance, or a new one for the validation layer, whose messages must not mix.
    ///
    /// Destroying the last instance unloads the drivers, and NVIDIA's stops loading again after some 200 times.
    pub(super) fn get() -> Result<Arc<Self>> {
        static KEPT: Mutex<Option<Arc<Instance>>> = Mutex::new(None);
        if std::env::var_os(VALIDATE).is_some_and(|value| !value.is_empty() && value != "0") {
            return Self::new(true);
        }
        let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        let instance = kept.take().map_or_else(|| Self::new(false), Ok)?;
        Ok(kept.insert(instance).clone())
    }

    fn new(validate: bool) -> Result<Arc<Self>> {
        let entry = load().map_err(|cause| no_driver(format!("the Vulkan loader cannot be opened ({cause})")))?;
        // SAFETY: a query with no preconditions.
        let available = unsafe { entry.enumerate_instance_extension_properties(None) }.to("list its extensions")?;

        let application = vk::ApplicationInfo::default().application_name(c"flowg").api_version(vk::API_VERSION_1_3);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        let mut extensions = Vec::new();
        if lists(&available, khr::portability_enumeration::NAME) {
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
        let layers = [LAYER.as_ptr()];
        let checks = [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION];
        let mut features = vk::ValidationFeaturesEXT::default().enabled_validation_features(&checks);
        if validate {
            extensions.extend([ext::debug_utils::NAME.as_ptr(), ext::validation_features::NAME.as_ptr()]);
            info = info.enabled_layer_names(&layers).push_next(&mut features);
        }
        // SAFETY: all that `info` points to lives until the call returns.
        let raw = match unsafe { entry.create_instance(&info.enabled_extension_names(&extensions), None) } {
            Err(vk::Result::ERROR_LAYER_NOT_PRESENT) => {
                let cause = "the Khronos validation layer is not installed, or cannot be loaded".into();
                return Err(Error::Environment { variable: VALIDATE, cause });
            }
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => return Err(no_driver("the loader finds none")),
            other => other.to("start")?,
        };

        let mut instance = Self { entry, raw, messenger: None, messages: Arc::default(), devices: Mutex::default() };
        if validate {
            let debug = ext::debug_utils::Instance::new(&instance.entry, &instance.raw);
            let (severity, kind) =
                (vk::DebugUtilsMessageSeverityFlagsEXT::WARNING, vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION);
            let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
                .message_severity(severity | vk::DebugUtilsMessageSeverityFlagsEXT::ERROR)
                .message_type(kind | vk::DebugUtilsMessageTypeFlagsEXT::PERFORMANCE)
                .pfn_user_callback(Some(keep_message))
                .user_data(Arc::as_ptr(&instance.messages).cast_mut().cast());
            // SAFETY: the extension is enabled, and `messages` outlives the messenger.
            let messenger = unsafe { debug.create_debug_utils_messenger(&info, None) }.to("attach to the validator")?;
            instance.messenger = Some((debug, messenger));
        }
        Ok(Arc::new(instance))
    }

    pub(super) fn validates(&self) -> bool {
        self.messenger.is_some()
    }

    /// Fails with what the validation layer has said since the last call.
    pub(super) fn check(&self) -> Result<()> {
        let messages = std::mem::take(&mut *self.messages.lock().unwrap_or_else(PoisonError::into_inner));
        if messages.is_empty() { Ok(()) } else { Err(Error::Validation(messages.join("\n"))) }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: every device holds an `Arc` of its instance, so none is left.
        unsafe {
            if let Some((debug, messenger)) = self.messenger.take() {
                debug.destroy_debug_utils_messenger(messenger, None);
            }
            self.raw.destroy_instance(None);
        }
        // No run is left to fail for what the layer said during teardown.
        if let Err(error) = self.check() {
            eprintln!("{error}");
        }
    }
}

unsafe extern "system" fn keep_message(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    messages: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes valid data, and the pointer to `Instance::messages` that it was given.
    let (text, messages) = unsafe { ((*data).message_as_c_str(), &*messages.cast::<Messages>()) };
    let mut messages = messages.lock().unwrap_or_else(PoisonError::into_inner);
    if messages.len() < MESSAGES_KEPT {
        messages.push(text.unwrap_or(c"(no text)").to_string_lossy().into_owned());
    }
    vk::FALSE
}
