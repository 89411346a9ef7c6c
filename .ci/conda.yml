# conda-forge's builds with MKL, for `make test-conda`. The solver does not prefer the newest
# Python, so raise its bound when numba and torch are built for the next.
# Whatever else the package needs, such as torchsde, comes from pip.
channels: [conda-forge]
dependencies:
  - python>=3.14
  - libblas=*=*mkl
  - pytorch-cpu
  - cloudpickle
  - distributed
  - h5netcdf
  - h5py
  - matplotlib-base
  - networkx
  - numba
  - opt_einsum
  - pip
  - pot
  - psutil
  - scikit-learn
  - scipy
  - tbb
  - threadpoolctl
  - tqdm
  - xarray
