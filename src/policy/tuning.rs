//! The tuned numbers, each with its reason. Times are those of an H200.

use std::time::Duration;

use crate::units::{GIB, KIB, MIB};

// Pages.

/// Copies over smaller pages run 10 to 25% slower.
pub const FULL_SPEED_PAGE: u64 = 16 * MIB;
/// Real jobs have 20 to 100 holes at their peaks, so this many pages lose about 1%.
pub const PAGES_IN_A_POOL: u64 = 512;
/// A pool that moves too much has this many for each heap, if that is fewer: a quarter fewer moves
/// for about 1% more memory.
pub const PAGES_IN_A_RESTLESS_HEAP: u64 = 64;
/// Jobs with a few huge blocks have few holes, and move the most bytes.
pub const PAGES_IN_A_BLOCK: u64 = 64;
/// Beyond this, fewer driver calls no longer make up for what a partly used page wastes.
pub const LARGEST_PAGE: u64 = 64 * MIB;
/// A page is no larger than the room that is left over this, so a job fits in 1% more than its peak.
pub const PAGES_IN_THE_ROOM: u64 = 1280;
/// A page is no larger than this many of the block that it is made for, which may outlive all
/// its neighbours and then keeps the whole page.
pub const BLOCKS_IN_A_PAGE: u64 = 2;
/// The same two bounds after a trim, which is likely to come again and take the page whole.
pub const BLOCKS_IN_A_REFILLED_PAGE: u64 = 8;
pub const REFILLS_IN_THE_ROOM: u64 = 256;
/// Blocks whose length is a multiple of this are kept on page borders.
pub const ROUND_BLOCK: u64 = 16 * MIB;

// Plain allocations.

/// Blocks under half of this share a segment or a page, so that rounding loses little.
pub const SHARED_SEGMENT: u64 = 20 * MIB;
/// A small block would keep a larger idle segment from ever going back to the driver.
pub const PROTECTED_SEGMENT: u64 = 64 * MIB;
/// Pinning is slow and pinned memory cannot be swapped, so it is hardly rounded.
pub const PINNED_GRAIN: u64 = 16 * KIB;
/// A pinned segment has room for several blocks, up to this part of what the pool holds. Segments
/// that fit one block each are of no use once sizes rise, and then hold half as much again.
pub const POOL_PER_PINNED_SEGMENT: u64 = 8;
/// While sizes rise, a pinned segment is longer than its block by this part. Otherwise each longer
/// block would pin all its memory anew.
pub const PINNED_BLOCK_PER_SPARE: u64 = 4;
/// Pinning this much takes a third of a second, which no one allocation should exceed for others.
pub const LARGEST_SHARED_PINNED_SEGMENT: u64 = GIB;
/// Plain allocations cannot be joined, so changing sizes leave useless ones behind. They are freed
/// once a pool holds this many times its peak. Freeing waits for the device, so it must be rare.
pub const CACHE_PER_PEAK: u64 = 2;

// Growing or moving.

/// So that a small pool does not pass the same few pages around, or free the same few allocations.
pub const LEAST_SLACK: u64 = 48 * MIB;
/// Memory is spent to save time only while the pool's capacity over this stays free.
pub const CAPACITY_PER_RESERVE: u64 = 8;
/// A job goes on after a trim if its peak over this is still live. Weights are more than that, and
/// what an ended job leaves behind is less.
pub const PEAK_PER_SURVIVOR: u64 = 64;
/// Addresses that a trim has left bare are given up if so many allocations have not needed them.
pub const BARE_FOR_ALLOCATIONS: u64 = 1 << 16;

// The cost of moves.

/// A move takes 0.1 ms, and a job about a millisecond to fill a gigabyte. So one move for each so many
/// bytes allocated takes 0.4% of its time.
pub const BYTES_PER_MOVE: u64 = 24 * GIB;
/// One request counts as this many moves at most: a rare large one is no reason to grow.
pub const MOST_MOVES_COUNTED: u64 = 6;
/// A pool that owes this many moves makes larger pages.
pub const MOVES_OWED_FOR_LARGE_PAGES: u64 = 32;
/// One that owes this many may grow by [`MOST_PERCENT_FOR_MOVES`].
pub const FULL_DEBT: u64 = 150;
/// Serving jobs hold more than this under PyTorch's expandable segments.
pub const MOST_PERCENT_FOR_MOVES: u64 = 30;
/// Or by this, if that is more: a small pool with many threads has a few pages idle in each.
pub const FULL_GRANT_OF_A_SMALL_POOL: u64 = 256 * MIB;

// Guests.

/// A heap that holds less than its pool over this may place blocks in the holes of others.
pub const POOL_PER_GUEST: u64 = 8;
/// It looks at this many of the shortest fitting holes in each.
pub const HOLES_PER_SIBLING: usize = 8;
/// A guest's calls are never cached, so one miss in this many gets the heap memory of its own.
pub const MISSES_PER_OWN_PAGE: u32 = 16;

// Waiting.

/// Frees that only a drain can release pile up to this before the next of them waits for one.
pub const DRAIN_BACKLOG: u64 = 128 * MIB;
/// A free of a block this large, or of a large one that leaves a hole of [`FENCED_HOLE`], gets a
/// fence that other streams can wait for. Lower figures would slow threads down: eight that record
/// events at once take 3 µs for each.
pub const FENCED_BLOCK: u64 = 8 * MIB;
pub const FENCED_HOLE: u64 = 64 * MIB;
/// So many frees get a fence each: the first of an ordinary stream, which may be short-lived, and
/// those after another stream has searched in vain, which costs about as much.
pub const EAGER_FENCES: u64 = 128;
/// After that it leaves this many unfenced at most, which are few enough to be remembered one by one.
pub const MOST_UNFENCED_FREES: u32 = REMEMBERED_FREES as u32 * 3 / 4;
/// It also leaves no more than its live bytes over this.
pub const LIVE_PER_UNFENCED: u64 = 16;
/// An idle stream passes a new fence within this many polls, of about 0.2 µs each.
pub const POLLS_OF_A_NEW_FENCE: usize = 48;
/// How long a trim waits for the device. The stream may be waiting for the very thread that trims.
pub const TRIM_WAIT: Duration = Duration::from_millis(250);
/// How long a free waits for the drain that it has begun.
pub const DRAIN_WAIT: Duration = Duration::from_millis(50);
/// How long releasing a pool waits: enough for an idle stream to pass a new fence.
pub const RELEASE_WAIT: Duration = Duration::from_micros(500);
/// How long an allocation competes with other threads for memory that keeps coming free.
pub const CONTEST_WAIT: Duration = Duration::from_secs(30);
/// The driver reports a destroyed graph from a thread of its own, about 0.4 ms later.
pub const GRAPH_NOTICE: Duration = Duration::from_millis(2);
/// A new fence on an idle stream passes within this long.
pub const NEW_FENCE_WAIT: Duration = Duration::from_micros(10);
/// With more allocations than this, counting their granules would slow a query too much.
pub const MOST_BLOCKS_AUDITED: u64 = 4096;
/// So many frees can pin a few dozen granules more than the cap.
pub const FEWEST_FREES_PER_AUDIT: u64 = 32;
/// Between two polls of a long wait.
pub const POLL_PAUSE: Duration = Duration::from_micros(50);

// Host pages.

/// What a pool that may overflow leaves of the device at first. Under PyTorch, cuBLAS and cuDNN take
/// 164 MiB in the first forward pass, and 74 more in the first backward one.
pub const HEADROOM_AT_FIRST: u64 = 352 * MIB;
/// What it leaves once they have started, for kernels that are loaded later.
pub const LEAST_HEADROOM: u64 = 128 * MIB;
/// It never leaves more than 1/16 of the device.
pub const DEVICE_PER_HEADROOM: u64 = 16;
/// A driver may refuse the last pages that it calls free.
pub const UNUSABLE_TAIL: u64 = 4 * MIB;
/// Neighbouring pages sleep as one, up to this length. One by one, mapping their host pages would
/// take as long as the copy.
pub const SLEEPING_STRETCH: u64 = 256 * MIB;

// Neighbours and idleness.

/// A neighbour is waited for until it has been silent for this long...
pub const NEIGHBOUR_SILENCE: Duration = Duration::from_millis(500);
/// ...and all of them for this long, in which one can give back a whole card of small pages.
pub const NEIGHBOURS_IN_ALL: Duration = Duration::from_secs(10);
/// Neighbours compete for what they give back, so a request that would fail asks this often.
pub const ASKS_BEFORE_FAILING: usize = 8;
/// A neighbour speaks after each so much. In the smallest pages that takes about 100 ms.
pub const RELEASED_AT_A_TIME: u64 = 1024 * MIB;
/// After asking in vain, a pool that can overflow does not ask for this many times as long.
pub const PAUSE_PER_ASKING: u32 = 50;
/// A process that makes no call for this long may be made to wait for its own GPU work.
pub const IDLE_FOR_A_DRAIN: Duration = Duration::from_millis(20);
/// So the cache goes back at most a quarter later than it was asked to.
pub const LOOKS_PER_IDLE_TIME: u32 = 8;
/// How soon the thread that gives it back follows a change of options.
pub const LONGEST_NAP: Duration = Duration::from_millis(250);

// Bounds on bookkeeping, so that no call costs more as streams and pools come and go.

/// The unfinished fences that a heap keeps, each with an event.
pub const MOST_FENCES: usize = 256;
/// Fences are polled after this many new ones, and this many at a time: later ones are seldom done.
pub const FENCES_IN_A_POLL: usize = 16;
/// The latest frees of a heap are remembered one by one, to tell them from older ones beside them.
pub const REMEMBERED_FREES: usize = 32;
/// One call tidies this many heaps at most, or asks as many for quota or for a hole.
pub const HEAPS_IN_A_CALL: usize = 32;
/// A search for idle memory looks at this many heaps before it asks whether it has enough.
pub const HEAPS_IN_A_SURVEY: usize = 8;
/// Unless memory is short it looks at this many of the longest holes, and more for a long block.
pub const HOLES_IN_A_SURVEY: u64 = 128;

// Statistics.

/// A heap gets a ledger of its own after this many calls with no other heap's in between.
pub const CALLS_FOR_OWN_LEDGER: u32 = 1024;
/// It gives that up after borrowing quota this often in a row, which costs more than sharing.
pub const BORROWINGS_FOR_SHARED_LEDGER: u32 = 8;
/// More than the threads that allocate at once on a large machine.
pub const MOST_OWN_LEDGERS: usize = 256;
/// A busy heap is locked about half of the time.
pub const TRIES_FOR_EACH_LENDER: usize = 4;
