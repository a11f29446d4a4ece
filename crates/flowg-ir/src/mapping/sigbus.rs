//! Reading a mapped page past the end of its file raises SIGBUS. For flowg's own mappings the handler here puts zeros in
//! their place and notes it; any other SIGBUS goes where it went before.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Once, OnceLock};

use memmap2::Mmap;

/// The handler can take no lock, so slots are never freed, and are found through links that are set once.
#[derive(Default)]
struct Slot {
    is_taken: AtomicBool,
    /// 0 unless `bytes` is that of a live mapping.
    start: AtomicUsize,
    bytes: AtomicUsize,
    has_faulted: AtomicBool,
    next: OnceLock<Box<Slot>>,
}

static FIRST: OnceLock<Box<Slot>> = OnceLock::new();
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// The addresses of a mapping. It must be dropped before that is.
pub(super) struct Region(&'static Slot);

impl Region {
    pub(super) fn guard(map: &Mmap) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(install);
        let mut slot = FIRST.get_or_init(Box::default);
        while slot.is_taken.swap(true, SeqCst) {
            slot = slot.next.get_or_init(Box::default);
        }
        slot.has_faulted.store(false, SeqCst);
        slot.bytes.store(map.len(), SeqCst);
        slot.start.store(map.as_ptr() as usize, SeqCst);
        Self(slot)
    }

    pub(super) fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.0.start.store(0, SeqCst);
        self.0.is_taken.store(false, SeqCst);
    }
}

fn install() {
    // SAFETY: all zeros are a valid `sigaction`, both pointers are to such structures, and the handler has the signature
    // that SA_SIGINFO asks for.
    unsafe {
        let (mut own, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, std::ptr::null(), &raw mut previous);
        _ = PREVIOUS.set(previous);
        own.sa_sigaction = handle as *const () as usize;
        own.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &raw const own, std::ptr::null_mut());
    }
}

/// Maps zeros over the region that holds `address`, if there is one.
fn zero_region(address: usize) -> bool {
    std::iter::successors(FIRST.get(), |slot| slot.next.get()).any(|slot| {
        let (start, bytes) = (slot.start.load(SeqCst), slot.bytes.load(SeqCst));
        // Another thread may have given the slot to another mapping between those two loads.
        if start == 0 || address.wrapping_sub(start) >= bytes || slot.start.load(SeqCst) != start {
            return false;
        }
        slot.has_faulted.store(true, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: these are exactly the pages of a mapping that the faulting thread borrows, so it is still alive. They
        // stay readable, and its owner unmaps them as before.
        unsafe { libc::mmap(start as *mut c_void, bytes, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    })
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the system passes a valid `siginfo_t`, which has an address if a fault raised the signal.
    let fault = unsafe { ((*info).si_code == libc::BUS_ADRERR).then(|| (*info).si_addr() as usize) };
    let Some(previous) = PREVIOUS.get().filter(|_| !fault.is_some_and(zero_region)) else { return };
    type Plain = extern "C" fn(c_int);
    type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: `previous` is what the system held, so its flags tell its handler's signature. Both calls to the system
    // are allowed in a handler.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous, std::ptr::null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, WithInfo>(handler)(signal, info, context)
            }
            handler => std::mem::transmute::<usize, Plain>(handler)(signal),
        }
    }
}
