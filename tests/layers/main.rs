//! Checks what the files under `src` import.

mod circles;
mod rows;
mod source;
