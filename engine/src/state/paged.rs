//! A sorted collection in small shared pages.
//!
//! A copy costs one pointer a page, and a page is copied when it is next changed, which is what
//! lets a checkpoint be taken while work goes on. Items that arrive in order fill their pages, and
//! both ends take constant time, so it is also smaller and faster here than a B-tree.

use std::collections::VecDeque;
use std::sync::Arc;

pub(crate) trait Keyed: Clone {
    type Key: Ord + Copy;
    fn key(&self) -> Self::Key;

    /// Where `key` would be if keys ran on from `first` without a gap.
    fn guess(_first: Self::Key, _key: Self::Key) -> usize {
        0
    }
}

impl Keyed for u64 {
    type Key = Self;
    fn key(&self) -> Self {
        *self
    }
}

impl<A: Ord + Copy, B: Ord + Copy> Keyed for (A, B) {
    type Key = Self;
    fn key(&self) -> Self {
        *self
    }
}

const PAGE: usize = 256;

struct Page<T: Keyed> {
    /// No item of this page is below it, except in the first page; all earlier pages' items are.
    floor: T::Key,
    /// The items, unless they are shared. Both are empty only if this is the only page.
    own: VecDeque<T>,
    shared: Option<Arc<VecDeque<T>>>,
}

impl<T: Keyed> Page<T> {
    fn new(own: VecDeque<T>) -> Self {
        Self { floor: own[0].key(), own, shared: None }
    }

    #[inline]
    fn items(&self) -> &VecDeque<T> {
        self.shared.as_deref().unwrap_or(&self.own)
    }

    #[inline]
    fn items_mut(&mut self) -> &mut VecDeque<T> {
        if let Some(shared) = self.shared.take() {
            self.own = Arc::unwrap_or_clone(shared);
        }
        &mut self.own
    }
}

pub(crate) struct Paged<T: Keyed> {
    pages: VecDeque<Page<T>>,
    len: usize,
}

impl<T: Keyed> Default for Paged<T> {
    fn default() -> Self {
        Self { pages: VecDeque::new(), len: 0 }
    }
}

#[inline]
fn search<T: Keyed>(items: &VecDeque<T>, key: T::Key) -> Result<usize, usize> {
    let (Some(first), Some(last)) = (items.front(), items.back()) else { return Err(0) };
    let guess = T::guess(first.key(), key);
    match items.get(guess) {
        Some(item) if item.key() == key => Ok(guess),
        _ if last.key() < key => Err(items.len()),
        _ => {
            let (front, back) = items.as_slices();
            let place = match back.first() {
                Some(item) if item.key() <= key => front.len() + count_below(back, key),
                _ => count_below(front, key),
            };
            if items.get(place).is_some_and(|item| item.key() == key) {
                Ok(place)
            } else {
                Err(place)
            }
        }
    }
}

/// Each step of a binary search must wait for the cache miss of the one before. The probes of one
/// stride here do not depend on each other, so their misses overlap.
fn count_below<T: Keyed>(mut items: &[T], key: T::Key) -> usize {
    let mut below = 0;
    for stride in [32, 4, 1] {
        let runs = items.chunks_exact(stride).filter(|run| run[stride - 1].key() < key).count();
        below += runs * stride;
        items = &items[runs * stride..items.len().min((runs + 1) * stride)];
    }
    below
}

impl<T: Keyed> Paged<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// A copy that shares the pages.
    pub fn share(&mut self) -> Self {
        let share = |Page { floor, own, shared }: &mut Page<T>| {
            let shared = shared.get_or_insert_with(|| Arc::new(std::mem::take(own)));
            Page { floor: *floor, own: VecDeque::new(), shared: Some(shared.clone()) }
        };
        Self { pages: self.pages.iter_mut().map(share).collect(), len: self.len }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The page in which `key` belongs, and its place there.
    #[inline]
    fn locate(&self, key: T::Key) -> Option<(usize, Result<usize, usize>)> {
        let last = self.pages.len().checked_sub(1)?;
        let page = if last == 0 || key < self.pages[1].floor {
            0
        } else if key >= self.pages[last].floor {
            last
        } else {
            // The first page's floor may be stale, but it is below the second's.
            self.pages.partition_point(|page| page.floor <= key).max(1) - 1
        };
        Some((page, search(self.pages[page].items(), key)))
    }

    #[inline]
    pub fn get(&self, key: T::Key) -> Option<&T> {
        let near = &self.pages.front()?.own;
        let guessed = near.front().and_then(|first| near.get(T::guess(first.key(), key)));
        guessed.filter(|item| item.key() == key).or_else(|| self.get_anywhere(key))
    }

    #[inline(never)]
    fn get_anywhere(&self, key: T::Key) -> Option<&T> {
        let (page, place) = self.locate(key)?;
        self.pages[page].items().get(place.ok()?)
    }

    /// The caller must leave the item's key as it is.
    #[inline]
    pub fn get_mut(&mut self, key: T::Key) -> Option<&mut T> {
        let (page, place) = self.locate(key)?;
        let place = place.ok()?;
        self.pages[page].items_mut().get_mut(place)
    }

    #[inline]
    pub fn first(&self) -> Option<&T> {
        self.pages.front()?.items().front()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.pages.iter().flat_map(|page| page.items().iter())
    }

    /// The items from `key` on.
    pub fn iter_from(&self, key: T::Key) -> impl Iterator<Item = &T> {
        let (page, Ok(place) | Err(place)) = self.locate(key).unwrap_or((0, Ok(0)));
        let mut pages = self.pages.range(page..);
        let first = pages.next().into_iter().flat_map(move |page| page.items().range(place..));
        first.chain(pages.flat_map(|page| page.items().iter()))
    }

    /// Adds an item, in place of any with the same key.
    #[inline]
    pub fn insert(&mut self, item: T) {
        // A shared page has no room of its own.
        if let Some(Page { floor, own, .. }) = self.pages.back_mut()
            && own.len() < own.capacity().min(PAGE)
            && own.back().is_none_or(|last| last.key() < item.key())
        {
            if own.is_empty() {
                *floor = item.key();
            }
            self.len += 1;
            return own.push_back(item);
        }
        self.insert_anywhere(item);
    }

    #[inline(never)]
    fn insert_anywhere(&mut self, item: T) {
        let key = item.key();
        let Some((page, place)) = self.locate(key) else { return self.add_page(0, item) };
        let last_page = page + 1 == self.pages.len();
        let target = &mut self.pages[page];
        target.floor = key.min(target.floor);
        let place = match place {
            Ok(place) => return target.items_mut()[place] = item,
            Err(PAGE) if last_page => return self.add_page(page + 1, item),
            Err(place) => place,
        };
        let items = target.items_mut();
        if items.len() == PAGE {
            let upper = items.split_off(PAGE / 2);
            items.shrink_to_fit();
            self.pages.insert(page + 1, Page::new(upper));
            return self.insert(item);
        }
        if items.len() == items.capacity() {
            // Pages in the middle fill slowly, and there may be many of them.
            let more = if last_page { items.len() } else { PAGE / 16 };
            items.reserve_exact(more.clamp(1, PAGE - items.len()));
        }
        if place == items.len() {
            items.push_back(item)
        } else {
            items.insert(place, item)
        }
        self.len += 1;
    }

    fn add_page(&mut self, page: usize, item: T) {
        let mut items = VecDeque::with_capacity(if page == 0 { 1 } else { PAGE });
        items.push_back(item);
        self.pages.insert(page, Page::new(items));
        self.len += 1;
    }

    #[inline]
    pub fn remove(&mut self, key: T::Key) -> Option<T> {
        let near = &mut self.pages.front_mut()?.own;
        if (near.len() > 1 || self.len == 1) && near.front().is_some_and(|item| item.key() == key) {
            self.len -= 1;
            return near.pop_front();
        }
        self.remove_anywhere(key)
    }

    #[inline(never)]
    fn remove_anywhere(&mut self, key: T::Key) -> Option<T> {
        let (page, place) = self.locate(key)?;
        let (place, pages) = (place.ok()?, self.pages.len());
        let items = self.pages[page].items_mut();
        let item = if place == 0 { items.pop_front() } else { items.remove(place) };
        self.len -= 1;
        if items.is_empty() && pages > 1 {
            self.pages.remove(page);
        } else if page > 0 && items.len() * 4 <= items.capacity() * 3 {
            items.shrink_to_fit();
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn behaves_as_a_sorted_set_and_its_clones_stand_still() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut paged, mut plain) = (Paged::default(), BTreeSet::new());
            let mut clone = (paged.share(), plain.clone());
            for step in 0..6000u64 {
                let key = if seed % 2 == 0 { rng.u64(..3000) } else { step / 2 + rng.u64(..40) };
                match rng.u8(..10) {
                    0..=5 if step < 4000 => drop((paged.insert(key), plain.insert(key))),
                    0..=7 => assert_eq!(paged.remove(key), plain.take(&key), "seed {seed}"),
                    8 => assert_eq!(
                        paged.first().copied().and_then(|k| paged.remove(k)),
                        plain.pop_first()
                    ),
                    _ => assert!(paged.iter_from(key).take(300).eq(plain.range(key..).take(300))),
                }
                assert_eq!(
                    (paged.len(), paged.get(key)),
                    (plain.len(), plain.get(&key)),
                    "seed {seed}"
                );
                if step % 500 == 0 {
                    assert!(clone.0.iter().eq(&clone.1), "seed {seed}");
                    clone = (paged.share(), plain.clone());
                }
            }
        }
    }
}
