from docs.operators import PAGE, aten_sections, converter_table


def test_the_documented_table_is_that_of_the_code():
    assert f"\n\n{converter_table()}\n\n" in PAGE.read_text(), "run `python -m docs.operators`"


def test_every_core_aten_op_is_listed_as_the_code_treats_it():
    assert aten_sections() in PAGE.read_text(), "run `python -m docs.operators`"
