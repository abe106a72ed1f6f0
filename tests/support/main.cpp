#define BOOST_TEST_MODULE spikeguard
#include <boost/test/unit_test.hpp>

#include "known_leaks.hpp"
