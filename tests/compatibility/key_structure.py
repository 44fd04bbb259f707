"""The nested keys of a JSON value, without the values. Shared by the tests and make_fixtures.py."""

LIST_ITEM = "[]"


def get_key_structure(*values):
    """Return the union of the keys of `values` as nested dictionaries. The items of a list merge under `LIST_ITEM`."""
    children = {}
    for value in values:
        if isinstance(value, dict):
            for key, child in value.items():
                children.setdefault(key, []).append(child)
        elif isinstance(value, list) and value:
            children.setdefault(LIST_ITEM, []).extend(value)
    return {key: get_key_structure(*child_values) for key, child_values in children.items()}


def find_missing_keys(expected, actual, prefix=""):
    """Return the dotted path of each key that is in the structure `expected` but not in the structure `actual`."""
    missing = []
    for key, children in expected.items():
        missing += find_missing_keys(children, actual[key], f"{prefix}{key}.") if key in actual else [prefix + key]
    return missing
