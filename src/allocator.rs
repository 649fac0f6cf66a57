//! The process's allocator, and how soon it gives freed pages back.

use std::ffi::c_long;

use parking_lot::Mutex;

/// A request makes many small allocations, which would take a fifth of a move's CPU time with glibc's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const REUSE_MILLISECONDS: c_long = 100;
static REUSERS: Mutex<usize> = Mutex::new(0);

/// Freed pages go back at once, since holding them even briefly adds 8 MiB to the peak of a move of small objects.
pub fn init() {
    // By default whole blocks are held four times as long, which adds a part's buffer to the peak of a multipart copy.
    mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_mult, 1);
    hold_freed_pages(0);
}

fn hold_freed_pages(milliseconds: c_long) {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, milliseconds);
}

/// While one exists, freed pages are held briefly. A large body takes a new buffer for each read,
/// and faulting those in would be a third of its copy's CPU time.
pub struct PageReuse(());

impl PageReuse {
    pub fn begin() -> Self {
        let mut reusers = REUSERS.lock();
        *reusers += 1;
        hold_freed_pages(REUSE_MILLISECONDS);
        Self(())
    }
}

impl Drop for PageReuse {
    fn drop(&mut self) {
        let mut reusers = REUSERS.lock();
        *reusers -= 1;
        if *reusers == 0 {
            hold_freed_pages(0);
        }
    }
}
