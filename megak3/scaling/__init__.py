"""The scaling-law search behind `megak3 sweep`. Read search.py first, then tuning.py and law.py."""
