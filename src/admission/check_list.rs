//! The checks of one admission.

use std::ops::{Deref, DerefMut};

use super::check::Check;

/// A vector that keeps its removed elements, so that a new check overwrites one in place.
/// `Vec::push` would build the check on the stack and copy it, which costs a tenth of a decision.
#[derive(Default)]
pub struct CheckList {
    elements: Vec<Check>,
    len: usize,
}

impl CheckList {
    #[inline(always)]
    pub fn push_with(&mut self, create_check: impl FnOnce() -> Check) -> &mut Check {
        let index = self.len;
        self.len += 1;
        if index >= self.elements.len() {
            std::hint::cold_path();
            return self.elements.push_mut(create_check());
        }
        let element = &mut self.elements[index];
        *element = create_check();
        element
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.len = 0;
    }
}

impl Deref for CheckList {
    type Target = [Check];

    #[inline(always)]
    fn deref(&self) -> &[Check] {
        &self.elements[..self.len]
    }
}

impl DerefMut for CheckList {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Check] {
        &mut self.elements[..self.len]
    }
}
