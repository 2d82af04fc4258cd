baton_library(baton_test_support PCH base DEPS GTest::gmock)
