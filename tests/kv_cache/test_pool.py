import numpy as np

from motet.kv_cache.pool import SPARE_PAGE, PagePool, page_keys


def test_a_key_covers_every_earlier_id_and_the_salt():
    rows = np.arange(20, dtype=np.int32).reshape(10, 2)
    keys = page_keys(rows, b"", 4)
    assert len(keys) == 2

    changed = rows.copy()
    changed[5, 1] += 1
    assert [a == b for a, b in zip(keys, page_keys(changed, b"", 4), strict=True)] == [True, False]
    changed[0, 0] += 1
    changed[5, 1] -= 1
    assert not set(keys) & set(page_keys(changed, b"", 4))
    assert not set(keys) & set(page_keys(rows, b"another speaker", 4))


def test_cached_pages_are_reused_last_and_a_prefix_outlives_its_continuation():
    pool = PagePool(3, page_size=4)
    pages = [pool.allocate(), pool.allocate()]
    for key, page in zip([b"a", b"b"], pages, strict=True):
        pool.publish(key, page)
    pool.release(pages)
    assert pool.available == 3

    taken = [pool.allocate(), pool.allocate()]
    assert taken[0] not in [*pages, SPARE_PAGE]
    assert taken[1] == pages[1]
    assert pool.share([b"a", b"b"]) == pages[:1]
    assert pool.available == 0
