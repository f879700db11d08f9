//! The tuned numbers, each with its reason. Times are those of an H200.

use std::time::Duration;

use crate::units::{KIB, MIB};

// Pages.

/// Copies over smaller pages run 10 to 25% slower.
pub const FULL_SPEED_PAGE: u64 = 16 * MIB;
/// Smaller blocks are mostly served from the GPU's cache, and may start on smaller pages.
pub const FULL_SPEED_BLOCK: u64 = 128 * MIB;
/// Real jobs have 20 to 100 holes at their peaks, so this many pages lose about 1%.
pub const PAGES_IN_A_POOL: u64 = 512;
/// Jobs with a few huge blocks have few holes, and move the most bytes.
pub const PAGES_IN_A_BLOCK: u64 = 64;
/// Beyond this, fewer driver calls no longer make up for what a partly used page wastes.
pub const LARGEST_PAGE: u64 = 64 * MIB;
/// Growth is rounded up to whole pages if that adds less than the pool's size over this.
pub const POOL_PER_ROUNDING: u64 = 256;

// Plain allocations.

/// Blocks under half of this share a segment, so that rounding loses little.
pub const SHARED_SEGMENT: u64 = 20 * MIB;
/// A small block would keep a larger idle segment from ever going back to the driver.
pub const PROTECTED_SEGMENT: u64 = 64 * MIB;
/// Pinning is slow and pinned memory cannot be swapped, so it is hardly rounded.
pub const PINNED_GRAIN: u64 = 16 * KIB;
/// Plain allocations cannot be joined, so changing sizes leave useless ones behind. They are freed
/// once a pool holds this many times its peak. Freeing waits for the device, so it must be rare.
pub const CACHE_PER_PEAK: u64 = 2;
/// A small pool may hold this much on top of that.
pub const CACHE_ALWAYS_ALLOWED: u64 = 64 * MIB;

// Growing or moving.

/// Each time that memory changes address or heap, the pool may grow by this much more, so that
/// small pools and busy streams stop passing the same few pages around.
pub const SLACK_PER_RESHUFFLE: u64 = 2 * MIB;
/// The most that a pool earns in that way, and the most that each busy heap adds.
pub const MOST_SLACK_PER_POOL: u64 = 48 * MIB;
pub const MOST_SLACK_PER_HEAP: u64 = 96 * MIB;
/// A heap that makes this many blocks between two misses gains more from slack than it costs.
pub const HITS_OF_A_GOOD_CACHE: u64 = 16;
/// Twice as many streams as one thread is expected to use in turn.
pub const REMEMBERED_LOSSES: usize = 128;
/// The same miss this often means that the job is repeating itself, and will go on paying.
pub const REPEATS: u32 = 5;
/// A miss counts again only after this many allocations: the layers of one batch repeat each
/// other, and say nothing about the next batch. One that stalls a stream always counts.
pub const ALLOCATIONS_BETWEEN_REPEATS: u64 = 1024;
/// More than a training step has.
pub const REMEMBERED_MISSES: usize = 64;
/// Repeating jobs may take this share of the device, or of their own peak if that is more.
pub const GRANT_PER_DEVICE: u64 = 128;
pub const GRANT_PER_PEAK: u64 = 50;

// Waiting.

/// A pool grows this far past its allowance before one stream is made to wait for another.
pub const GROWTH_BEFORE_WAITS: u64 = 8 * MIB;
/// Frees that only a drain can release pile up to this before the host waits for one.
pub const DRAIN_BACKLOG: u64 = 128 * MIB;
/// A free of a block this large, or of a large one that leaves a hole of [`FENCED_HOLE`], gets a
/// fence that other streams can wait for. Lower figures would slow threads down: eight that record
/// events at once take 3 µs for each.
pub const FENCED_BLOCK: u64 = 8 * MIB;
pub const FENCED_HOLE: u64 = 64 * MIB;
/// An idle stream passes a new fence within this many polls, of about 0.2 µs each.
pub const POLLS_OF_A_NEW_FENCE: usize = 48;
/// How long a trim waits for the device. The stream may be waiting for the very thread that trims.
pub const TRIM_WAIT: Duration = Duration::from_millis(250);
/// How long releasing a pool waits: enough for an idle stream to pass a new fence.
pub const RELEASE_WAIT: Duration = Duration::from_micros(500);
/// How long an uncached free waits. The driver's own free would wait too.
pub const PLAIN_FREE_WAIT: Duration = Duration::from_secs(1);
/// How long an allocation competes with other threads for memory that keeps coming free.
pub const CONTEST_WAIT: Duration = Duration::from_secs(30);
/// The driver reports a destroyed graph from a thread of its own, about 0.4 ms later.
pub const GRAPH_NOTICE: Duration = Duration::from_millis(2);
/// Between two polls of a long wait.
pub const POLL_PAUSE: Duration = Duration::from_micros(50);

// Bounds on bookkeeping, so that no call costs more as streams and pools come and go.

/// The unfinished fences that a heap keeps, each with an event.
pub const MOST_FENCES: usize = 256;
/// Finished fences are collected after this many new ones, at one or two queries in all.
pub const FENCES_BETWEEN_POLLS: u32 = 8;
/// A quick poll asks about this many fences at a time: later ones are seldom done.
pub const FENCES_IN_A_POLL: usize = 16;
/// Pending frees are polled once there are this many, and again whenever they have doubled.
pub const FIRST_PENDING_POLL: usize = 64;
/// The latest frees of a heap are remembered one by one, to tell them from older ones beside them.
pub const REMEMBERED_FREES: usize = 32;
/// One allocation tidies up to this many heaps.
pub const HEAPS_TIDIED: usize = 16;
/// A search for idle memory looks at this many heaps before it asks whether it has enough.
pub const HEAPS_IN_A_SURVEY: usize = 8;

// Statistics.

/// A heap gets a ledger of its own after this many calls with no other heap's in between.
pub const CALLS_FOR_OWN_LEDGER: u32 = 1024;
/// It gives that up after borrowing quota this often in a row, which costs more than sharing.
pub const BORROWINGS_FOR_SHARED_LEDGER: u32 = 8;
/// More than the threads that allocate at once on a large machine.
pub const MOST_OWN_LEDGERS: usize = 256;
/// How many heaps an overdrawn one asks for quota before it stops them all.
pub const LENDERS_ASKED: usize = 32;
/// A busy heap is locked about half of the time.
pub const TRIES_FOR_EACH_LENDER: usize = 4;
