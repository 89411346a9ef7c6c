# conda-forge's builds with MKL, on the newest Python that has them all. See `make test-conda`.
# Whatever else the package needs, such as torchsde, comes from pip.
channels: [conda-forge]
dependencies:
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
  - scipy
  - tbb
  - threadpoolctl
  - tqdm
  - xarray
