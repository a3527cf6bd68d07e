//! Interrupts a mask that holds up a step.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::ThreadId;
use std::time::Duration;

/// Work is interrupted after more than one of these, and at most two.
const TICK: Duration = Duration::from_millis(10);
/// The ticks without work after which the watching thread ends.
const IDLE_TICKS: usize = 100;

/// Guards the work of any number of threads.
#[derive(Clone, Default)]
pub(crate) struct Watchdog(Arc<Mutex<Watch>>);

#[derive(Default)]
struct Watch {
    /// What is running and has not been interrupted.
    works: Vec<Work>,
    /// Counts the ticks.
    now: usize,
    /// The tick at which the watching thread is to end, if there is one.
    end: Option<usize>,
}

struct Work {
    thread: ThreadId,
    start: usize,
    interrupt: Box<dyn Fn() + Send>,
}

impl Watchdog {
    /// Does `work`, unless `interrupt` had to be called.
    pub(super) fn guard<T>(&self, interrupt: Box<dyn Fn() + Send>, work: impl FnOnce() -> T) -> Option<T> {
        let (mut watch, thread) = (self.lock(), std::thread::current().id());
        if watch.end.is_none() {
            let watchdog = self.clone();
            std::thread::Builder::new().name("russet-watchdog".into()).spawn(move || watchdog.watch()).ok()?;
        }
        let start = watch.now;
        watch.end = Some(start + IDLE_TICKS);
        watch.works.push(Work { thread, start, interrupt });
        drop(watch);
        let result = work();
        self.lock().works.extract_if(.., |work| work.thread == thread).next().map(|_| result)
    }

    fn watch(&self) {
        loop {
            std::thread::sleep(TICK);
            let Watch { works, now, end } = &mut *self.lock();
            *now += 1;
            works.extract_if(.., |work| *now > work.start + 1).for_each(|work| (work.interrupt)());
            if end.take_if(|end| end == now).is_some() {
                return;
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Watch> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
