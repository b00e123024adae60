//! Keeps the kernel's symbols current, and resolves the samples that wait for them.

use std::panic::resume_unwind;

use super::super::code::{Need, Sampled};
use super::super::kernel::Kernel;
use super::super::records::RecordSource;
use super::Resolver;

impl<R: RecordSource> Resolver<R> {
    pub(super) fn load_kernel(&mut self, wait: bool) {
        if self.kernel.is_none() {
            self.loading_kernel.get_or_insert_with(|| std::thread::spawn(Kernel::load));
            let loaded = self.loading_kernel.take_if(|loading| wait || loading.is_finished());
            self.kernel = loaded.map(|thread| {
                Sampled::new(thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
            });
        }
    }

    pub(super) fn add_kernel_samples(&mut self, wait: bool) {
        self.follow_kernel();
        if !self.in_kernel.is_empty() || !self.walked.in_kernel.is_empty() {
            self.load_kernel(wait);
        }
        self.add_kernel_stacks();
        while let Some(kernel) = &mut self.kernel
            && let Some((address, sample)) = self.in_kernel.pop()
        {
            let place = kernel.in_kernel(&mut self.builder, address, Need::Code).place;
            self.builder.add_sample(place, sample);
        }
    }

    /// Modules and BPF programs come and go, and the next one often gets the same addresses.
    fn follow_kernel(&mut self) {
        if self.loading_kernel.is_some() {
            return;
        }
        let changes = self.host.records.take_kernel_code();
        let Some(kernel) = &mut self.kernel else { return };
        for change in changes {
            kernel.forget_at(change.addresses.start);
            kernel.code.apply(change);
        }
        let stacks = self.walked.in_kernel.iter().flat_map(|stack| &stack.addresses);
        let mut waiting = self.in_kernel.iter().map(|(address, _)| address).chain(stacks);
        if waiting.any(|address| kernel.code.may_be_in_module(*address))
            && kernel.code.has_other_modules()
        {
            let chosen = self.detail.choose(&self.builder, kernel.functions());
            kernel.describe(&mut self.builder, &chosen);
            self.kernel = None;
        }
    }
}
