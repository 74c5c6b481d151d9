"""Which sizes avoid cuDNN's builds."""

from pretune.torch.eager.attention.new_lengths import AttentionSize, NewLengths, Visits


def size(q_len, keys=None, batch=1, heads=12, kind="plain", training=False):
    return AttentionSize((batch, heads, q_len, 128), (batch, 2, keys or q_len, 128), training, kind)


def avoided(*sizes):
    lengths = NewLengths()
    return [place for place, each in enumerate(sizes) if lengths.is_one_of_many(each)]


def test_a_program_of_fixed_sizes_keeps_pytorchs_choice():
    def step(batch):
        return [size(512, batch=batch), size(64, batch=batch, kind="causal"), size(64, 512, batch), size(9, heads=3)]

    assert avoided(*step(32), *step(7), *step(32)) == []


def test_from_a_third_size_on_new_ones_are_avoided_and_prompts_follow_decoding():
    decoding = [size(1, keys) for keys in (21, 22, 23, 24)]
    assert avoided(size(20, kind="causal"), *decoding, size(30, kind="causal"), decoding[0], size(5, heads=3)) == [
        3,
        4,
        5,
    ]


def test_the_larger_a_call_the_sooner_it_gets_its_own_plan():
    assert size(1, 100).break_even_calls == 40_000
    assert 32 < size(2048, batch=4, heads=32, training=True).break_even_calls < 128


def test_a_small_cache_of_keys_that_grows_is_taken_in_runs():
    def runs(*sizes):
        lengths = NewLengths()
        found = [lengths.run_of(each) for each in sizes]
        return [each and found.index(each) for each in found]

    assert runs(*(size(1, keys) for keys in (61, 62, 63, 64, 65, 200, 40))) == [None, 1, 1, 3, 3, None, None]
    assert not any(runs(*(size(1, 500, batch) for batch in (1, 2, 4))))
    assert not any(runs(*(size(1, keys, batch=64) for keys in (8000, 8001, 8002))))
    assert not any(runs(*(size(1, keys, training=True) for keys in (61, 62, 63))))


def test_a_length_has_come_before_once_it_outlasts_a_step_or_returns():
    def returned(*lengths, layers=3):
        visits, calls, found = Visits(), dict.fromkeys(lengths, 0), []
        for length in lengths:
            for _ in range(layers):
                calls[length] += 1
                visits.note_call(length)
                has_come_before = visits.has_come_before(calls[length])
            found.append(has_come_before)
        return found

    assert returned(1, 2, 3, 4) == [False] * 4
    assert returned(1, 2, 1, 3) == [False, False, True, True]
    assert returned(1, 2, 2) == [False, False, True]
