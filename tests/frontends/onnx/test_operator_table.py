from docs.operators import PAGE, converter_table


def test_the_documented_table_is_that_of_the_code():
    assert f"\n\n{converter_table()}\n\n" in PAGE.read_text(), "run `python -m docs.operators`"
