//! The committed PTX, loaded into a context once for all its communicators.

use crate::cuda::context::Context;
use crate::cuda::driver::fetch;
use crate::cuda::driver::sys::{CUfunction, CUmodule};
use crate::error::Result;
use crate::os::fork::PerProcess;
use crate::os::sync::Mutex;
use crate::types::DataType;
use std::sync::{Arc, Weak};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

static LOADED: PerProcess<Mutex<Vec<Weak<Module>>>> = PerProcess::new();

pub struct Module {
    context: Arc<Context>,
    handle: CUmodule,
    /// A fold for each type, then the copy.
    functions: Vec<CUfunction>,
}

// SAFETY: any thread may use these handles.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    pub fn of(context: &Arc<Context>) -> Result<Arc<Self>> {
        let mut loaded = LOADED.get().lock();
        loaded.retain(|module| module.strong_count() > 0);
        let mut live = loaded.iter().filter_map(Weak::upgrade);
        if let Some(module) = live.find(|module| module.context.is_same(context)) {
            return Ok(module);
        }
        let module = Self::load(context).map_err(|error| error.context("cannot load the kernels"));
        module.map(Arc::new).inspect(|module| loaded.push(Arc::downgrade(module)))
    }

    pub fn is_loaded(context: &Context) -> bool {
        LOADED
            .get()
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .any(|module| module.context.is_same(context))
    }

    fn load(context: &Arc<Context>) -> Result<Self> {
        let (driver, _entered) = (context.driver, context.enter()?);
        // SAFETY: the text ends with a NUL, and `fetch` gives a place for the answer.
        let handle =
            fetch(|module| unsafe { driver.module_load_data(module, PTX.as_ptr().cast()) })?;
        let mut module = Self { context: context.clone(), handle, functions: Vec::new() };
        let folds = DataType::ALL.iter().map(|dtype| format!("collrs_fold_{dtype}\0"));
        for text in folds.chain(["collrs_copy\0".into()]) {
            let name = text.as_ptr().cast();
            // This also loads the kernel. That can wait for the whole context, so it must not be
            // left to a launch behind a stream's wait.
            // SAFETY: as above.
            let found = fetch(|found| unsafe { driver.module_get_function(found, handle, name) });
            module.functions.push(found?);
        }
        Ok(module)
    }

    pub fn fold(&self, dtype: DataType) -> CUfunction {
        self.functions[dtype as usize]
    }

    pub fn copy(&self) -> CUfunction {
        self.functions[DataType::ALL.len()]
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: this owns the module, and its users outlive their launches and graphs.
        self.context.release(|driver| _ = unsafe { driver.module_unload(self.handle) });
    }
}
