import unittest

from durations import spell


class SpellTest(unittest.TestCase):
    def test_the_largest_unit_comes_first(self):
        assert spell(5400) == "1h 30m"

    def test_units_that_are_zero_are_left_out(self):
        assert spell(86401) == "1d 1s"
