//! What someone gets by seizing a hop's state, or the memory around it, after a message.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::Direction;
use crate::uiv::Operation;
use crate::{CELL_LEN, CodePath, KeySize};

const RELAY: u8 = 3;

#[derive(Clone, Copy, Debug)]
struct Setting {
    path: CodePath,
    size: KeySize,
    operation: Operation,
}

impl Setting {
    fn all() -> impl Iterator<Item = Self> {
        CodePath::available().flat_map(|path| {
            [KeySize::Aes128, KeySize::Aes256].into_iter().flat_map(move |size| {
                [Operation::Encrypt, Operation::Decrypt].map(|operation| Self {
                    path,
                    size,
                    operation,
                })
            })
        })
    }

    fn material(self) -> Vec<u8> {
        let mut material = vec![0; self.size.state_len()];
        // From one seed, the shorter one's nonce, which is no key, would be in the longer one's key.
        StdRng::seed_from_u64(material.len() as u64).fill_bytes(&mut material);
        material
    }

    fn direction(self, material: &[u8]) -> Direction {
        Direction::new(self.path, self.size, self.operation, material).unwrap()
    }

    fn other_end(self) -> Self {
        let operation = match self.operation {
            Operation::Encrypt => Operation::Decrypt,
            Operation::Decrypt => Operation::Encrypt,
        };
        Self { operation, ..self }
    }
}

#[test]
fn state_taken_after_a_message_cannot_decrypt_it() {
    for setting in Setting::all() {
        let material = setting.material();
        let message = [0x5A; CELL_LEN];
        let mut recorded = message;
        setting.other_end().direction(&material).originate(RELAY, &mut recorded);

        // The thief also saw the wire, so give them the tweak that the message was sent under.
        for rewind_tweak in [false, true] {
            let mut seized = setting.direction(&material);
            let old_tweak = seized.chain.previous_tag;
            let mut cell = recorded;
            assert!(seized.receive(RELAY, &mut cell).is_some());
            assert_eq!(cell[16..], message[16..]);

            if rewind_tweak {
                seized.chain.previous_tag = old_tweak;
            }
            let mut cell = recorded;
            assert_eq!(seized.receive(RELAY, &mut cell), None, "{setting:?}");
            let intact = cell.iter().zip(&message).filter(|(a, b)| a == b).count();
            assert!(intact < 16, "{setting:?}: {intact} bytes came back");
        }
    }
}

#[test]
fn resting_at_any_point_changes_no_cell() {
    for setting in Setting::all() {
        let [mut rested, mut steady] = [(); 2].map(|()| setting.direction(&setting.material()));
        let rng = &mut StdRng::seed_from_u64(2);
        for _ in 0..300 {
            if rng.next_u32() % 3 == 0 {
                rested.rest();
            }
            let originates = rng.next_u32() % 4 == 0;
            let [first, second] = [&mut rested, &mut steady].map(|direction| {
                let mut cell = [7; CELL_LEN];
                match originates {
                    true => _ = direction.originate(RELAY, &mut cell),
                    false => direction.pass(RELAY, &mut cell),
                }
                cell
            });
            assert_eq!(first, second, "{setting:?}");
        }
    }
}

/// Reads this process's own memory through the kernel, which may look where Rust may not.
#[cfg(target_os = "linux")]
mod memory {
    use std::collections::HashSet;
    use std::fs::File;
    use std::hint::black_box;
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::uiv::Block;

    /// Its buffer is allocated beforehand, so that reading cannot reuse the memory under study.
    struct Region {
        address: usize,
        contents: Vec<u8>,
    }

    impl Region {
        fn of<T: ?Sized>(value: &T) -> Self {
            let address = std::ptr::from_ref(value).expose_provenance();
            Self { address, contents: vec![0; size_of_val(value)] }
        }

        /// Runs `work` far below any frame of the test's own, and returns the stack that it used.
        fn stack_of(work: impl FnOnce()) -> Self {
            #[inline(never)]
            fn call(work: impl FnOnce()) -> usize {
                let marker = 0_u8;
                let address = std::ptr::from_ref(black_box(&marker)).expose_provenance();
                black_box(Box::new(work) as Box<dyn FnOnce()>)();
                address
            }
            #[inline(never)]
            fn descend(work: impl FnOnce()) -> usize {
                let padding = [0_u8; 256 * 1024];
                black_box(&padding);
                let address = call(work);
                black_box(&padding);
                address
            }
            let contents = vec![0; 128 * 1024];
            Self { address: descend(work) - contents.len(), contents }
        }

        fn read(&mut self) -> &[u8] {
            let memory = File::open("/proc/self/mem").unwrap();
            memory.read_exact_at(&mut self.contents, self.address as u64).unwrap();
            &self.contents
        }

        fn count(&mut self, secrets: &HashSet<Block>) -> usize {
            self.read().windows(16).filter(|w| w != &[0; 16] && secrets.contains(*w)).count()
        }
    }

    /// Key material is told from padding, flags and pointers by its varied, nonzero bytes. Some
    /// of it has two equal halves, so no more than eight different bytes can be asked for.
    fn random_blocks(bytes: &[u8]) -> HashSet<Block> {
        let varied = |block: &Block| {
            let zeros = block.iter().filter(|&&byte| byte == 0).count();
            zeros < 2 && block.iter().collect::<HashSet<_>>().len() >= 7
        };
        bytes.as_chunks().0.iter().copied().filter(varied).collect()
    }

    /// Whatever the cipher stores now: round keys, hash keys and their powers.
    fn stored_secrets(direction: &Direction) -> HashSet<Block> {
        let secrets = random_blocks(Region::of(direction.cipher.as_deref().unwrap()).read());
        assert!(secrets.len() >= 18, "two AES schedules at least, but found {}", secrets.len());
        secrets
    }

    #[test]
    fn the_search_finds_a_secret_left_on_the_stack() {
        let material = Setting::all().next().unwrap().material();
        let mut stack = Region::stack_of(|| {
            let mut copy = [0; 1024];
            copy[..64].copy_from_slice(&material[..64]);
            black_box(&copy);
        });
        assert!(stack.count(&random_blocks(&material)) > 0);
    }

    #[test]
    fn an_update_leaves_no_old_key_or_stream_in_the_state_or_on_the_stack() {
        for (setting, passes) in Setting::all().flat_map(|setting| [(setting, 0), (setting, 3)]) {
            let material = setting.material();
            let mut direction = setting.direction(&material);
            let mut old = random_blocks(&material[..material.len() - 16]);
            let mut cell = [0; CELL_LEN];
            for _ in 0..passes {
                direction.pass(RELAY, &mut cell);
            }
            old.extend(stored_secrets(&direction));
            // A path may hold some powers only in registers at first. A much used twin stores them.
            let mut twin = setting.direction(&material);
            for _ in 0..3 {
                twin.pass(RELAY, &mut [1; CELL_LEN]);
            }
            old.extend(stored_secrets(&twin));

            // The message is all zeros, so the right part comes out as the bare key stream.
            cell.fill(0);
            let mut stack = Region::stack_of(|| _ = direction.originate(RELAY, &mut cell));
            old.extend(random_blocks(&cell[16..]));

            assert_eq!(
                Region::of(direction.cipher.as_deref().unwrap()).count(&old),
                0,
                "{setting:?}"
            );
            assert_eq!(stack.count(&old), 0, "{setting:?}");
            assert_eq!(stack.count(&stored_secrets(&direction)), 0, "{setting:?}");
        }
    }

    #[test]
    fn loading_passing_and_receiving_leave_no_key_on_the_stack() {
        for setting in Setting::all() {
            let material = setting.material();
            let mut secrets = random_blocks(&material[..material.len() - 16]);
            let mut loaded = None;
            let mut stack = Region::stack_of(|| loaded = Some(setting.direction(&material)));
            let mut direction = loaded.unwrap();
            secrets.extend(stored_secrets(&direction));
            assert_eq!(stack.count(&secrets), 0, "{setting:?}");

            let mut cell = [0; CELL_LEN];
            setting.other_end().direction(&material).originate(RELAY, &mut cell);
            let mut stack =
                Region::stack_of(|| assert!(direction.receive(RELAY, &mut cell).is_some()));
            secrets.extend(stored_secrets(&direction));
            assert_eq!(stack.count(&secrets), 0, "{setting:?}");

            for _ in 0..3 {
                let mut stack = Region::stack_of(|| direction.pass(RELAY, &mut cell));
                secrets.extend(stored_secrets(&direction));
                assert_eq!(stack.count(&secrets), 0, "{setting:?}");
            }
        }
    }

    #[test]
    fn resting_leaves_no_key_behind_and_waking_keeps_no_copy() {
        for setting in Setting::all().filter(|setting| setting.path.name() != "portable") {
            let material = setting.material();
            let mut direction = setting.direction(&material);
            let mut secrets = random_blocks(&material[..material.len() - 16]);
            secrets.extend(stored_secrets(&direction));
            let mut freed = Region::of(direction.cipher.as_deref().unwrap());
            let mut stack = Region::stack_of(|| direction.rest());
            assert_eq!([freed.count(&secrets), stack.count(&secrets)], [0, 0], "{setting:?}");
            assert!(Region::of(&*direction.chain).count(&secrets) >= 4);

            let mut stack = Region::stack_of(|| _ = direction.originate(RELAY, &mut [0; CELL_LEN]));
            let kept = Region::of(&*direction.chain).count(&secrets);
            assert_eq!([kept, stack.count(&secrets)], [0, 0], "{setting:?}");
        }
    }

    #[test]
    fn batches_leave_no_key_on_the_stack() {
        for setting in Setting::all() {
            let mut direction = setting.direction(&setting.material());
            let mut cells = [[0; CELL_LEN]; 6];
            let mut batch = cells.each_mut().map(|cell| (RELAY, cell));

            let mut stack = Region::stack_of(|| direction.pass_batch(&mut batch));
            assert_eq!(stack.count(&stored_secrets(&direction)), 0, "{setting:?}");
            let mut stack =
                Region::stack_of(|| assert_eq!(direction.receive_batch(&mut batch), None));
            assert_eq!(stack.count(&stored_secrets(&direction)), 0, "{setting:?}");
        }
    }

    #[test]
    fn dropping_wipes_the_keys_the_nonce_and_the_tag() {
        for setting in Setting::all() {
            let mut direction = setting.direction(&setting.material());
            for _ in 0..3 {
                direction.pass(RELAY, &mut [0; CELL_LEN]);
            }
            let mut secrets = stored_secrets(&direction);
            secrets.extend([direction.chain.nonce, direction.chain.previous_tag]);
            let mut regions =
                [Region::of(direction.cipher.as_deref().unwrap()), Region::of(&*direction.chain)];
            assert!(regions.iter_mut().all(|region| region.count(&secrets) > 0));

            drop(direction);
            assert!(regions.iter_mut().all(|region| region.count(&secrets) == 0), "{setting:?}");
        }
    }
}
