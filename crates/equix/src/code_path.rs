//! Chooses vector instructions at run time.
//!
//! The rest of the crate is plain Rust over arrays. [`CodePath::run`] has it compiled once for each
//! x86 instruction set, which is why its hot functions are all `#[inline(always)]`.

#![allow(unsafe_code)]

/// A set of instructions that this CPU can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CodePath(Instructions);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Instructions {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// What every x86-64 CPU has. Unlike on `Portable`, the solver compiles each hash function to
    /// machine code.
    #[cfg(target_arch = "x86_64")]
    Sse2,
    /// The interpreter has code of its own for this, and the solver compiles.
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl CodePath {
    /// Every path that this CPU can run, fastest first. The last is the portable one.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let vector = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("bmi1") && has!("bmi2");
            let avx512 = avx2 && has!("avx512f") && has!("avx512dq") && has!("avx512vl");
            [
                avx512.then_some(Instructions::Avx512),
                avx2.then_some(Instructions::Avx2),
                Some(Instructions::Sse2),
            ]
        };
        #[cfg(target_arch = "aarch64")]
        let vector = {
            // Other systems may not let a program maintain its own instruction cache.
            let is_supported = cfg!(all(target_os = "linux", target_endian = "little"));
            let neon = is_supported && std::arch::is_aarch64_feature_detected!("neon");
            [neon.then_some(Instructions::Neon)]
        };
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let vector = [None];
        vector.into_iter().flatten().chain([Instructions::Portable]).map(Self)
    }

    /// A short name, for reports.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Instructions::Sse2 => "sse2",
            #[cfg(target_arch = "aarch64")]
            Instructions::Neon => "neon",
            Instructions::Portable => "portable",
        }
    }

    pub(crate) fn fastest() -> Self {
        Self::available().next().unwrap_or(Self(Instructions::Portable))
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn instructions(self) -> Instructions {
        self.0
    }

    #[cfg(target_arch = "aarch64")]
    pub(crate) fn has_neon(self) -> bool {
        self.0 == Instructions::Neon
    }

    /// Calls `work`. As much of it as is inlined may use this path's instructions.
    #[inline(always)]
    pub(crate) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        match self.0 {
            // SAFETY: only `available` makes this variant, after detecting these features.
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => unsafe { with_avx512(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => unsafe { with_avx2(work) },
            _ => work(),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,bmi1,bmi2,avx512f,avx512dq,avx512vl")]
fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,bmi1,bmi2")]
fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
    work()
}
