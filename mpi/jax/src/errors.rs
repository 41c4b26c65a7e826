//! The text of each thread's latest failure, which XLA puts in its exception.

use std::cell::RefCell;
use std::ffi::c_int;

thread_local! {
    static TEXT: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Keeps `text`, and gives an error code.
pub fn fail(text: String) -> c_int {
    TEXT.set(text);
    1
}

#[unsafe(export_name = "MPIABI_Error_string")]
unsafe extern "C" fn error_string(_: c_int, string: *mut u8, length: *mut c_int) -> c_int {
    let text = TEXT.with_borrow(|text| format!("collrs: {text}"));
    let end = (0..512).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    // SAFETY: MPItrampoline's strings have room for 1,024 bytes.
    unsafe {
        string.copy_from(text.as_ptr(), end);
        (*string.add(end), *length) = (0, end as c_int);
    }
    0
}
