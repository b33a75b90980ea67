//! Tearless: lab.
