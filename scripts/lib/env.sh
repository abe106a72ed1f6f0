# shellcheck shell=bash
# Puts the checkout's tools and programs on the path. Source it; it installs and prints nothing.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

conda_tool=$(type -P micromamba mamba conda | head -n 1 || true)
if [ -z "${SPIKEGUARD_ROUTE:-}" ]; then
  if [ -n "$conda_tool" ] || [ -d "$root/.env/conda" ]; then
    SPIKEGUARD_ROUTE=conda
  else
    SPIKEGUARD_ROUTE=system
  fi
fi
prefix=$(realpath -m "$root/.env/$SPIKEGUARD_ROUTE")
build=$root/.build/$SPIKEGUARD_ROUTE

if [ "$SPIKEGUARD_ROUTE" = conda ]; then
  export CXX=$prefix/bin/$(uname -m)-conda-linux-gnu-g++
  export CC=$prefix/bin/$(uname -m)-conda-linux-gnu-gcc
  export CMAKE_PREFIX_PATH=$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
fi
export SPIKEGUARD_ROUTE SPIKEGUARD_BUILD=$build
export PATH=$build/bin:$prefix/bin:$PATH
export PYTHONPATH=$build/python${PYTHONPATH:+:$PYTHONPATH}
export CCACHE_DIR=${CCACHE_DIR:-$root/.env/ccache} CCACHE_BASEDIR=$root

# Let mpirun start more ranks than cores (OpenMPI 4, then 5), and start in a container.
export OMPI_MCA_rmaps_base_oversubscribe=${OMPI_MCA_rmaps_base_oversubscribe:-1}
export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy:-:oversubscribe}
if [ "$(id -u)" = 0 ]; then
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
fi
