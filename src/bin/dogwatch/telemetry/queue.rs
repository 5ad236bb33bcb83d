//! The way of log lines to standard error. When nobody reads a pod's output, a write there blocks, and the
//! thread that logs may be the one that must renew a Lease or stop an operator. So a thread of its own writes.

use std::io::{self, Write};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// With this many bytes waiting, further lines are dropped.
const MOST_WAITING: usize = 4 << 20;

#[derive(Clone)]
pub struct LogQueue {
    lines: mpsc::Sender<String>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    waiting_bytes: AtomicUsize,
    dropped_lines: AtomicUsize,
}

impl LogQueue {
    pub fn start(mut output: impl Write + Send + 'static) -> io::Result<Self> {
        let (lines, queued) = mpsc::channel::<String>();
        let queue = Self { lines, counts: Arc::default() };
        let counts = Arc::clone(&queue.counts);
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for line in queued {
                // One write for each line, so that a wrapped operator's output does not land in the middle of
                // it. A closed output must not stop the replica.
                let _ = output.write_all(line.as_bytes());
                let dropped = counts.dropped_lines.load(Relaxed);
                if counts.waiting_bytes.fetch_sub(line.len(), Relaxed) == line.len() && dropped > 0 {
                    counts.dropped_lines.fetch_sub(dropped, Relaxed);
                    tracing::warn!(lines = dropped, "log lines were dropped, because nobody read them");
                }
            }
        })?;
        Ok(queue)
    }

    pub fn push(&self, line: String) {
        if self.counts.waiting_bytes.load(Relaxed) >= MOST_WAITING {
            self.counts.dropped_lines.fetch_add(1, Relaxed);
        } else {
            self.counts.waiting_bytes.fetch_add(line.len(), Relaxed);
            let _ = self.lines.send(line);
        }
    }

    /// Waits until every line is written, for at most `limit`.
    pub fn flush(&self, limit: Duration) {
        let began = Instant::now();
        while self.counts.waiting_bytes.load(Relaxed) > 0 && began.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_nobody_reads_are_kept_up_to_a_limit() {
        let (mut reader, writer) = io::pipe().unwrap();
        let queue = LogQueue::start(writer).unwrap();
        (0..6).for_each(|_| queue.push("x".repeat(MOST_WAITING / 2)));
        assert_eq!(queue.counts.dropped_lines.load(Relaxed), 4);
        drop(queue);
        assert_eq!(io::copy(&mut reader, &mut io::sink()).unwrap(), MOST_WAITING as u64);
    }
}
