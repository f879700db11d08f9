//! How much to copy out before it is asked for, and how much room to leave when fetching early.
//!
//! Blocks that are needed last-in, first-out come in *waves*, such as training steps. A wave is
//! expected to be as short of memory as the last one that was, scaled by the size of its blocks.

/// A wave's scale is the largest of this many first blocks, which is about one layer of a model.
const SAMPLE: u32 = 16;
/// A wave has ended when no more than this part of its bytes is still parked.
const ENDED: f64 = 1.0 / 4.0;
/// After so many waves in a row were copied for nothing, the last shortage is forgotten.
const FALSE_ALARMS: u32 = 3;
/// Copies run ahead of a shortage by this part of the device's capacity. Early fetches leave at
/// least as much free.
const LEAD: f64 = 1.0 / 64.0;
/// What each wave leaves of the room that early fetches have learnt to spare.
const SPARE_KEPT: f64 = 15.0 / 16.0;

pub(super) fn part(bytes: u64, share: f64) -> u64 {
    (bytes as f64 * share) as u64
}

#[derive(Clone, Copy, Default)]
struct Wave {
    blocks: u32,
    scale: u64,
    /// The bytes that were allocated when it began.
    base: u64,
    most_parked: u64,
    /// How far above `base` it would have gone with room.
    height: u64,
    most_on_host: u64,
    /// The largest request that found no room.
    largest_request: u64,
    has_copied: bool,
}

#[derive(Default)]
pub(super) struct Forecast {
    wave: Wave,
    last_short: Option<Wave>,
    false_alarms: u32,
    /// As of the last shortage.
    capacity: u64,
    spare: u64,
}

impl Forecast {
    /// `parked` is what was parked before this block.
    pub fn note_parked(&mut self, bytes: u64, parked: u64, allocated: impl FnOnce() -> u64) {
        if parked <= part(self.wave.most_parked, ENDED) {
            self.end_wave();
            self.wave = Wave { base: allocated(), ..Wave::default() };
        }
        let wave = &mut self.wave;
        wave.blocks += 1;
        wave.scale = wave.scale.max(if wave.blocks <= SAMPLE { bytes } else { 0 });
        wave.most_parked = wave.most_parked.max(parked + bytes);
    }

    fn end_wave(&mut self) {
        self.spare = part(self.spare, SPARE_KEPT);
        if self.is_short() {
            (self.last_short, self.false_alarms) = (Some(self.wave), 0);
        } else if self.wave.has_copied {
            self.false_alarms += 1;
            self.last_short.take_if(|_| self.false_alarms >= FALSE_ALARMS);
        }
    }

    pub fn note_copy(&mut self) {
        self.wave.has_copied = true;
    }

    /// Blocks have left for a `request`. `demand` is all that is live with it, on the host or not.
    pub fn note_shortage(&mut self, request: u64, demand: u64, on_host: u64, capacity: u64) {
        let wave = &mut self.wave;
        wave.height = wave.height.max(demand.saturating_sub(wave.base)).max(wave.most_parked);
        wave.most_on_host = wave.most_on_host.max(on_host);
        wave.largest_request = wave.largest_request.max(request);
        self.capacity = capacity;
    }

    /// A block that was fetched early has had to leave again unused.
    pub fn note_wasted_fetch(&mut self, bytes: u64) {
        self.spare = (self.spare.max(self.wave.largest_request) + bytes).min(self.capacity / 2);
    }

    pub fn is_short(&self) -> bool {
        self.wave.most_on_host > 0
    }

    /// The bytes of this wave that should have a copy by now.
    pub fn wanted_copies(&self) -> u64 {
        let expected = self.last_short.filter(|last| last.scale > 0).map_or(0, |last| {
            let scaled = part(last.height, self.wave.scale as f64 / last.scale as f64);
            (last.most_on_host + scaled).saturating_sub(last.height)
        });
        match expected.max(self.wave.most_on_host) {
            0 => 0,
            short => short + part(self.capacity, LEAD),
        }
    }

    /// The room that an early fetch must leave.
    pub fn margin(&self) -> u64 {
        self.spare.max(self.wave.largest_request) + part(self.capacity, LEAD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parks 100 blocks above a base of 1,000, and says how much should have been copied.
    fn wave(forecast: &mut Forecast, block: u64) -> u64 {
        (0..100).for_each(|index| forecast.note_parked(block, index * block, || 1000));
        forecast.wanted_copies()
    }

    fn after_a_shortage() -> Forecast {
        let mut forecast = Forecast::default();
        assert_eq!(wave(&mut forecast, 10), 0);
        forecast.note_shortage(10, 2000, 200, 0);
        forecast
    }

    #[test]
    fn the_shortage_is_scaled_by_the_size_of_the_blocks() {
        let mut forecast = after_a_shortage();
        assert_eq!(
            [10, 9, 8, 5, 20].map(|block| wave(&mut forecast, block)),
            [200, 100, 0, 0, 1200]
        );
    }

    #[test]
    fn a_shortage_that_does_not_return_is_forgotten() {
        let mut forecast = after_a_shortage();
        let copy = |_| (wave(&mut forecast, 10), forecast.note_copy()).0;
        assert_eq!([(); 4].map(copy), [200, 200, 200, 0]);
    }
}
