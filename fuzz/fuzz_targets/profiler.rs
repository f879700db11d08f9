#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vralloc_fuzz::profiler(data);
});
