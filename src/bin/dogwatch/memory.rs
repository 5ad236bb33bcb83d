//! The allocator, and giving freed memory back to the system.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// With glibc's allocator, a sixth of the operator's processor time goes to allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const GIVE_BACK_EVERY: Duration = Duration::from_secs(5);

thread_local! {
    static GIVEN_BACK_AT: Cell<Instant> = Cell::new(Instant::now());
}

/// Returns freed memory to the system, and is called when a thread is about to sleep. mimalloc does that by
/// itself only while a thread goes on allocating, which an operator at rest hardly does.
pub fn give_back() {
    if GIVEN_BACK_AT.get().elapsed() >= GIVE_BACK_EVERY {
        mimalloc::collect(true);
        GIVEN_BACK_AT.set(Instant::now());
    }
}
