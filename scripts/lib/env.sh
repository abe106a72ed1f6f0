# shellcheck shell=bash
# Puts the checkout's tools and programs on the path. Source it; it installs and prints nothing.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)

conda_tool=$(type -P micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}" | sed -n 1p || true)
if [ -z "${SPIKEGUARD_ROUTE:-}" ]; then
  if [ -d "$root/.env/conda" ] || { [ -n "$conda_tool" ] && [ ! -d "$root/.env/system" ]; }; then
    SPIKEGUARD_ROUTE=conda
  else
    SPIKEGUARD_ROUTE=system
  fi
fi
prefix=$(realpath -m "$root/.env/$SPIKEGUARD_ROUTE")
build=$root/.build/$SPIKEGUARD_ROUTE

if [ "$SPIKEGUARD_ROUTE" = conda ]; then
  CC=$prefix/bin/$(uname -m)-conda-linux-gnu-gcc
  CXX=$prefix/bin/$(uname -m)-conda-linux-gnu-g++
  export CC CXX CMAKE_PREFIX_PATH=$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
fi
export SPIKEGUARD_ROUTE SPIKEGUARD_BUILD=$build
export SPIKEGUARD_TENSORBOARD_PYTHON=$root/.env/tensorboard/bin/python
export SPIKEGUARD_STACKS_PYTHON=$root/.env/stacks/bin/python
export PATH=$build/bin:$prefix/bin:$PATH
export PYTHONPATH=$build/python${PYTHONPATH:+:$PYTHONPATH}
export CCACHE_DIR=${CCACHE_DIR:-$root/.env/ccache} CCACHE_BASEDIR=$root

# Let mpirun start more ranks than cores (OpenMPI 4, then 5), and start in a container.
export OMPI_MCA_rmaps_base_oversubscribe=${OMPI_MCA_rmaps_base_oversubscribe:-1}
export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy:-:oversubscribe}
if [ "$(id -u)" = 0 ]; then
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
fi
