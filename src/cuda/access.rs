//! Whether kernels can do a call, and the addresses that they know its buffers by.

use super::context::Context;
use super::driver::fetch;
use super::driver::sys::CUpointer_attribute;
use super::memory::Memory;
use crate::engine::{Operation, Work};
use crate::error::Result;
use crate::reduce::Operator;
use crate::types::Collective;

pub enum Access {
    Kernels,
    /// It touches only pageable memory, or none.
    Host,
    /// Only the bridge can do it, for this reason.
    Bridge(String),
}

/// The address on the device, which for registered memory may be another. Zero if there is none.
fn on_device(context: &Context, address: usize) -> Result<usize> {
    let mut attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
    // SAFETY: `fetch` gives a place for the one answer. The address is not dereferenced.
    fetch(|value: *mut usize| unsafe {
        context.driver.pointer_get_attributes(1, &mut attribute, &mut value.cast(), address as u64)
    })
}

/// If kernels can do `work`, gives it their addresses. The context must be entered.
pub fn redirect(context: &Context, work: &mut Work, ranks: usize) -> Result<Access> {
    let scalar = match work {
        Work::Collective(operation) if operation.is_empty() => return Ok(Access::Host),
        Work::Collective(Operation { op: Some(Operator::PreMulSumAt { address, .. }), .. }) => {
            Some(*address)
        }
        _ => None,
    };
    let touches = work.touches(ranks);
    let first = |writes| {
        let touch = touches.iter().find(|it| it.writes == writes && !it.addresses.is_empty());
        touch.map(|touch| touch.addresses.start)
    };
    // How far the input, the output and the scalar are from their places on the device.
    let (mut shifts, mut known, mut pageable) = ([0; 3], false, false);
    for (shift, address) in shifts.iter_mut().zip([first(false), first(true), scalar]) {
        let Some(address) = address else { continue };
        // Some systems give pageable memory an address on the device too. It stays the host's.
        if Memory::at(context, address, "a buffer at")? == Memory::Pageable {
            pageable = true;
            continue;
        }
        match on_device(context, address)? {
            0 => return Ok(Access::Bridge(format!("the device has no mapping of {address:#x}"))),
            there => (*shift, known) = (there.wrapping_sub(address), true),
        }
    }
    let [input, output, scalar] = shifts;
    match work {
        Work::Collective(Operation { collective: Collective::Barrier, .. }) => {}
        _ if pageable && known => {
            return Ok(Access::Bridge("the call mixes pageable memory with CUDA's".into()));
        }
        Work::Collective(Operation { op: Some(Operator::Custom(_)), routine, .. }) if !pageable => {
            let why = format!("{routine}: a custom operator runs on the host");
            return Ok(Access::Bridge(why));
        }
        // A rank with only empty blocks still meets the others.
        Work::Collective(operation) if !pageable => {
            operation.input = operation.input.wrapping_add(input);
            operation.output = operation.output.wrapping_add(output);
            if let Some(Operator::PreMulSumAt { address, .. }) = &mut operation.op {
                *address = address.wrapping_add(scalar);
            }
        }
        Work::Send(send) if known => send.data = send.data.wrapping_add(input),
        Work::Receive(receive) if known => receive.data = receive.data.wrapping_add(output),
        Work::Local(send, receive) if known => {
            send.data = send.data.wrapping_add(input);
            receive.data = receive.data.wrapping_add(output);
        }
        _ => return Ok(Access::Host),
    }
    Ok(Access::Kernels)
}
